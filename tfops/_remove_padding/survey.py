"""What the original does with its inputs and masks, which must be known before it is copied."""

from typing import Any, NamedTuple

import keras
from keras import layers

from tfops._keras.advice import MASKED
from tfops._keras.private import Call, call_that_gave, calls_of, mask_of
from tfops._keras.sources import ATTENTION, MASK_KEYWORDS, makes_mask, step_arguments
from tfops._keras.sublayers import is_plain_graph, walk
from tfops._keras.wrapper import unwrapped
from tfops.layers import OnPadded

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
        wrapped = isinstance(call.operation, OnPadded)
        if _embeds(layer, given) or (rank > 2 and _is_over_steps(layer, rank)) or wrapped:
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
            sliced = type(layer).__name__ == "GetItem" and len(y.shape) >= rank
            kept = [x for x in given if sliced or (keeps_axis and y.shape[1:2] == x.shape[1:2])]
            pooled = len(y.shape) < rank and isinstance(layer, MASKED)
            inputs = frozenset().union(*(flows[id(x)].inputs for x in kept))
            return _Flow() if pooled else _Flow(inputs, made)

        return list(map(flow, call.outputs))


def _has_any_length(shape: tuple[int | None, ...]) -> bool:
    return shape[1:2] == (None,) and None not in shape[2:]


def _embeds(layer: Any, given: list[Any]) -> bool:
    """Whether `layer` is an embedding, or one of the user's own that has one and gets ids."""
    if not (isinstance(layer, keras.Layer) and given):
        return False
    inside = "int" in given[0].dtype and any(
        isinstance(x, layers.Embedding) for _, x in walk(layer)
    )
    return inside or isinstance(layer, layers.Embedding)


def _is_over_steps(layer: Any, rank: int) -> bool:
    name, axes = type(layer).__name__, keras.tree.flatten(getattr(layer, "axis", None))
    if name in ("Sum", "Mean", "Max", "Amax", "Cumsum", "Softmax"):
        return [x and x % rank for x in axes] == [1]
    return (
        isinstance(layer, (*MASKED, layers.Masking))
        or "1D" in name
        or hasattr(layer, "_reads_rows")
    )


def masks_in(call: Call) -> list[keras.KerasTensor]:
    found = keras.tree.flatten([call.kwargs.get(name) for name in MASK_KEYWORDS])
    return [x for x in found if x is not None]


def is_filled_in(masks: Any, call: Call) -> bool:
    """Whether `masks` are those that the call's arguments carry, which Keras passes by itself.

    In a loaded model they are other tensors, so this compares how they are worked out.
    """
    own = [_recipe(mask) for x in call.inputs if (mask := mask_of(x)) is not None]
    return all(x is None or _recipe(x) in own for x in keras.tree.flatten(masks))


def _recipe(mask: Any) -> set[Any]:
    """The operations that a mask comes from, their constants, and the tensors that they test."""
    found: set[Any] = set()
    seen, pending = set(), [mask]
    for x in pending:
        if not isinstance(x, keras.KerasTensor):
            found.add(repr(x))
        elif id(x) not in seen:
            seen.add(id(x))
            if x.dtype == "bool" and (call := call_that_gave(x)).inputs:
                found.add(type(call.operation))
                pending += keras.tree.flatten((call.args, call.kwargs))
            else:
                found.add(id(x))
    return found


def given_to_model(call: Call) -> list[Any]:
    """The arguments of a call of a Functional or Sequential model, in the order of its inputs."""
    model, given = call.operation, call.args[0] if call.args else call.kwargs["inputs"]
    if isinstance(given, dict) and all(x.name in given for x in model.inputs):
        by_name = isinstance(model, keras.Sequential) or not isinstance(model.input, dict)
        return [given[x.name] for x in model.inputs] if by_name else keras.tree.flatten(given)
    return keras.tree.flatten(given)
