"""Which layers are known to ignore masked steps, and running a model of them with no mask lost."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfops._keras.private import (
    Call,
    functional,
    mask_keywords,
    replay,
    takes_training,
    with_logits,
)
from tfops._keras.sources import (
    ATTENTION,
    MASK_KEYWORDS,
    makes_mask,
    step_arguments,
    unwrapped_to_ours,
)
from tfops._keras.stepwise import activates_steps_alone, treats_steps_alone
from tfops._keras.sublayers import is_plain_graph, walk

Masked = tuple[Any, Any]  # a tensor, and its mask or None


_TAKE_MASK = (
    *ATTENTION,
    *(layers.RNN, layers.Bidirectional, layers.TimeDistributed),
    *(layers.BatchNormalization, layers.GlobalAveragePooling1D),
)
_CONVOLUTIONS = (layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D)
# Layers and operations that work on each step's features, if their `axis` is one of those.
_PER_STEP = {
    *("Dense", "EinsumDense", "Embedding", "Identity", "Rescaling", "Normalization", "Cast"),
    *("LayerNormalization", "RMSNormalization", "UnitNormalization"),
    *("Dropout", "SpatialDropout1D", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *("Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax"),
    *("Relu", "Gelu", "Silu", "Sigmoid", "Tanh", "Negative"),
    *("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"),
    *("Divide", "TrueDivide"),
}


def follows_mask(layer: keras.Layer, ranks: list[int | None], at_front: bool) -> bool:
    """Whether the padding of `layer`'s arguments is known to reach no real step and no loss.

    `ranks` has the rank of each argument that is padded, and None for the others. `at_front` says
    that no masked step comes before a real one.
    """
    if any(x.activity_regularizer is not None and not _is_ours(x) for _, x in walk(layer)):
        return False
    if not is_plain_graph(layer):
        return _knows(layer, min(filter(None, ranks), default=3), at_front)
    if len(ranks) != len(layer.inputs):
        return False
    unknown = []

    def step(call: Call, is_padded: Callable[[Any], bool]) -> list[bool]:
        padded = [x for x in call.inputs if is_padded(x)]
        if padded:
            rank = min(len(x.shape) for x in padded)
            # A mask among the arguments would stand in place of that of the padding.
            masks = [call.kwargs.get(x) for x in MASK_KEYWORDS]
            own = any(x is not None for x in keras.tree.flatten(masks))
            scores = call.kwargs.get("return_attention_scores")
            if own or scores or not _knows(call.operation, rank, at_front):
                unknown.append(call)
        return [bool(x) for x in _output_masks(call, lambda x: is_padded(x) or None)]

    replay(layer, [rank is not None for rank in ranks], step)
    return not unknown


def _is_ours(layer: Any) -> bool:
    return hasattr(unwrapped_to_ours(layer), "_steps_position")


def _knows(operation: Any, rank: int, at_front: bool) -> bool:
    operation = unwrapped_to_ours(operation)
    if _is_ours(operation):
        return not makes_mask(operation) and not hasattr(operation, "_node_mask")
    if not type(operation).__module__.startswith("keras."):
        return False
    if isinstance(operation, layers.Embedding):
        return not operation.mask_zero
    axes = keras.tree.flatten(getattr(operation, "axis", -1))
    activation = getattr(operation, "activation", keras.activations.linear)
    if rank < 3 or any(axis is None or axis % rank < 2 for axis in axes):
        return False
    if isinstance(operation, layers.Bidirectional):
        return all(
            _knows(x, rank, at_front) for x in (operation.forward_layer, operation.backward_layer)
        )
    if isinstance(operation, layers.TimeDistributed):
        return treats_steps_alone(operation.layer)
    if getattr(operation, "data_format", None) == "channels_first":
        return False
    if isinstance(operation, _TAKE_MASK):
        return rank == 3 or not isinstance(operation, ATTENTION)
    if isinstance(operation, layers.EinsumDense) and not _keeps_two_axes(operation.equation):
        return False
    if isinstance(operation, _CONVOLUTIONS):
        looks_back = at_front and operation.padding == "causal"
        known = operation.strides == (1,) and (looks_back or operation.kernel_size == (1,))
    else:
        known = type(operation).__name__ in _PER_STEP
    return known and activates_steps_alone(activation)


def _keeps_two_axes(equation: str) -> bool:
    inputs, kernel, outputs = re.split(",|->", equation)
    return inputs[:2] == outputs[:2] and not set(inputs[:2]) & set(kernel)


def _output_masks(call: Call, mask_of: Callable[[Any], Any]) -> list[Any]:
    """The mask of each output, for an operation that `_knows`."""
    operation, given = unwrapped_to_ours(call.operation), step_arguments(call.args, call.kwargs)
    if _is_ours(operation):
        given = (
            [] if getattr(operation, "_uses_up_mask", False) else [given[operation._steps_position]]
        )
    elif isinstance(operation, ATTENTION):
        given = given[:1]
    masks = [mask_of(x) for x in given if isinstance(x, keras.KerasTensor)]
    mask = next((x for x in masks if x is not None), None)
    pooled = isinstance(operation, layers.GlobalAveragePooling1D)
    # Any later outputs are states.
    return [
        mask if i == 0 and len(y.shape) > 2 and not pooled else None
        for i, y in enumerate(call.outputs)
    ]


def run_with_masks(model: keras.Model, inputs: list[Masked], training: Any) -> Any:
    """Make the calls of a `model` that `follows_mask`, and hand each layer its masks directly.

    On its way through the model, a mask would be lost at `x + y`, or at an attention layer.
    """

    def enter(value: Masked, declared: keras.KerasTensor) -> Masked:
        return tf.cast(value[0], declared.dtype), value[1]  # as the model would

    def step(call: Call, value_of: Callable[[Any], Masked]) -> list[Masked]:
        def mask_of(x: Any) -> Any:
            return value_of(x)[1] if isinstance(x, keras.KerasTensor) else None

        operation = call.operation
        # Copies, which have no mask of Keras's for a layer to warn about.
        args, kwargs = call.filled(lambda x: with_logits(tf.identity, value_of(x)[0]))
        if _is_ours(operation) or isinstance(unwrapped_to_ours(operation), _TAKE_MASK):
            signature = inspect.signature(operation.call)
            named = signature.bind(*call.args, **call.kwargs).arguments
            for name, key in mask_keywords(signature).items():
                masks = keras.tree.map_structure(mask_of, named.get(name))
                if any(mask is not None for mask in keras.tree.flatten(masks)):
                    kwargs[key] = masks
        if (
            isinstance(operation, keras.Layer)
            and takes_training(operation)
            and training is not None
        ):
            kwargs["training"] = training if kwargs.get("training") is None else kwargs["training"]
        outputs = keras.tree.flatten(operation(*args, **kwargs))
        if _is_ours(operation):  # which may change the steps
            return [(y, mask_of(y)) for y in outputs]
        return list(zip(outputs, _output_masks(call, mask_of), strict=True))

    outputs = [y for y, _ in replay(model, inputs, step, enter)]
    structure = functional(model).output
    if keras.tree.is_nested(structure) and not isinstance(structure, dict) and len(outputs) == 1:
        return outputs[0]  # as the model would
    return keras.tree.pack_sequence_as(structure, outputs)


def padding_goes_unread(model: keras.Layer, layer: keras.Layer) -> bool:
    """Whether `model` holds `layer`, and gives the same results however far its `ToPadded` pad."""
    if not is_plain_graph(model):
        return False
    seen, readers = [], []

    def step(call: Call, is_padded: Callable[[Any], bool]) -> list[bool]:
        operation = unwrapped_to_ours(call.operation)
        seen.append(operation)
        kinds = (layers.RNN, layers.Bidirectional, layers.GlobalAveragePooling1D)
        sums_up = isinstance(operation, kinds) and _knows(operation, 3, at_front=True)
        sums_up = sums_up and all(len(y.shape) == 2 for y in call.outputs)
        if any(map(is_padded, call.inputs)) and not (sums_up or _is_ours(operation)):
            readers.append(call)
        own = _is_ours(operation) and any(map(is_padded, call.inputs))
        own &= not getattr(operation, "_uses_up_mask", False)
        pads = getattr(operation, "_pads_to_longest", False)
        return [(own and not y.ragged) or pads for y in call.outputs]

    outputs = replay(model, [False] * len(model.inputs), step)
    return any(x is layer for x in seen) and not readers and not any(outputs)
