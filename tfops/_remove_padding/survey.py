"""What the original does with its inputs and masks, which must be known before it is copied."""

from typing import Any, NamedTuple

import keras
from keras import layers

from tfops._keras.advice import MASKED
from tfops._keras.private import Call, calls_of, mask_of
from tfops._keras.sources import ATTENTION, makes_mask, step_arguments
from tfops._keras.sublayers import is_plain_graph
from tfops._keras.wrapper import unwrapped

MASK_KEYWORDS = ("mask", "query_mask", "value_mask", "key_mask")
# Layers that leave padding out of their work if a mask reaches them.
FOLLOW_MASKS = (
    *(kind for kind in MASKED if kind is not layers.TimeDistributed),
    *(layers.BatchNormalization, layers.GroupNormalization, layers.Softmax),
)
_LOOKUPS = (layers.Embedding, layers.StringLookup, layers.IntegerLookup, layers.Hashing)


class _Flow(NamedTuple):
    """What a tensor of the original carries."""

    inputs: frozenset[int] = frozenset()  # those whose axis 1 is its axis 1
    masks: frozenset[int] = frozenset()  # the ids of the layers that made its mask


class Survey:
    """Follows each input's axis 1, and each mask, through a model.

    Attributes:
        sequences: The places of the inputs that hold sequences.
        followed: The ids of the layers whose mask some layer, or the loss, follows.
        unmasked: The ids of the layers that could follow a mask, and get none.
    """

    def __init__(self, model: keras.Model) -> None:
        shapes = [x.shape for x in model.inputs]
        self.sequences = {i for i, x in enumerate(shapes) if _has_any_length(x)}
        self.followed: set[int] = set()
        self.unmasked: set[int] = set()
        long = [len(x) > 1 and x[1] != 1 for x in shapes]
        for flow in self._model(model, [_Flow(frozenset([i] * x)) for i, x in enumerate(long)]):
            self.followed |= flow.masks

    def _model(self, model: keras.Model, flows: list[_Flow]) -> list[_Flow]:
        known = dict(zip(map(id, model.inputs), flows, strict=True))
        for call in calls_of(model):
            if is_plain_graph(call.operation):
                found = self._model(call.operation, [known[id(x)] for x in given_to_model(call)])
            else:
                found = self._call(call, {id(x): known[id(x)] for x in call.inputs})
            known.update(zip(map(id, call.outputs), found, strict=True))
        return [known[id(y)] for y in model.outputs]

    def _call(self, call: Call, flows: dict[int, _Flow]) -> list[_Flow]:
        layer, given = unwrapped(call.operation), step_arguments(call.args, call.kwargs)
        given = [x for x in given if id(x) in flows and len(x.shape) > 1]
        rank = max((len(x.shape) for x in given), default=0)
        given = [x for x in given if len(x.shape) == rank]
        masks = [x for x in masks_in(call) if id(x) in flows]
        if isinstance(layer, layers.Embedding) or (rank > 2 and _is_over_steps(layer)):
            self.sequences.update(*(flows[id(x)].inputs for x in given + masks))
        made = frozenset().union(*(flows[id(x)].masks for x in given))
        if isinstance(layer, FOLLOW_MASKS) or hasattr(layer, "_steps_position"):
            self.followed |= made
            if not (made or masks):
                self.unmasked.add(id(call.operation))
        # A merging layer drops the mask if any of its inputs has none, and an operator always does.
        each = given[:1] if isinstance(layer, ATTENTION) else given
        passes = getattr(layer, "supports_masking", False)
        if not (passes and all(flows[id(x)].masks for x in each)):
            made = frozenset()
        if makes_mask(layer):
            made = frozenset([id(layer)])
        # On a matrix, these layers take axis 1 for features.
        mixes = getattr(layer, "weights", None) or isinstance(layer, layers.RepeatVector)
        keeps_axis = rank > 2 or isinstance(layer, _LOOKUPS) or not mixes

        def flow(y: keras.KerasTensor) -> _Flow:
            kept = [x for x in given if keeps_axis and y.shape[1:2] == x.shape[1:2]]
            pooled = len(y.shape) < rank and isinstance(layer, MASKED)
            inputs = frozenset().union(*(flows[id(x)].inputs for x in kept))
            return _Flow() if pooled else _Flow(inputs, made)

        return list(map(flow, call.outputs))


def _has_any_length(shape: tuple[int | None, ...]) -> bool:
    return shape[1:2] == (None,) and None not in shape[2:]


def _is_over_steps(layer: Any) -> bool:
    kinds = (*MASKED, layers.Masking)
    return isinstance(layer, kinds) or "1D" in type(layer).__name__ or hasattr(layer, "_reads_rows")


def masks_in(call: Call) -> list[keras.KerasTensor]:
    found = keras.tree.flatten([call.kwargs.get(name) for name in MASK_KEYWORDS])
    return [x for x in found if x is not None]


def has_own_masks(call: Call) -> bool:
    """Whether Keras may have filled in the call's masks, from those that its arguments carry."""
    return any(mask_of(x) is not None for x in call.inputs)


def given_to_model(call: Call) -> list[Any]:
    """The arguments of a call of a Functional or Sequential model, in the order of its inputs."""
    model, given = call.operation, call.args[0] if call.args else call.kwargs["inputs"]
    if isinstance(given, dict) and all(x.name in given for x in model.inputs):
        by_name = isinstance(model, keras.Sequential) or not isinstance(model.input, dict)
        return [given[x.name] for x in model.inputs] if by_name else keras.tree.flatten(given)
    return keras.tree.flatten(given)
