"""Refusing a layer in the wrong wrapper, by naming what to use in its place."""

import keras
from keras import layers

from tfops._keras.quirks.copying import is_graph
from tfops._keras.shapes import is_ragged
from tfops._keras.wrapper import Proxy

# What reads a whole row, and follows a mask.
MASKED = (
    layers.RNN,
    layers.Bidirectional,
    layers.Attention,
    layers.MultiHeadAttention,
    layers.GroupQueryAttention,
    layers.TimeDistributed,
    layers.GlobalAveragePooling1D,
)
# What reads along a row, and would take the padding for real steps.
_UNMASKED = {
    layers.Conv1D: "`SequenceConv`",
    (layers.DepthwiseConv1D, layers.SeparableConv1D): "`SequenceConv(groups=)`",
    (layers.MaxPooling1D, layers.AveragePooling1D): "`SequenceWindowPool`",
    layers.GlobalMaxPooling1D: "`SequencePool`",
    (layers.Flatten, layers.Reshape): "`PerStep` or `RaggedReshape` for each step's features",
}


def follows_mask(layer: keras.Layer) -> bool:
    """Whether that is known from its class."""
    return follows_mask(layer.layer) if isinstance(layer, Proxy) else isinstance(layer, MASKED)


def check_for_on_padded(layer: keras.Layer) -> None:
    if instead := _instead_of(layer):
        raise ValueError(
            f"`layer` must follow a mask, or it takes the padding for real steps; use {instead}. "
            f"Received: the {type(layer).__name__} `{layer.name}`"
        )


def check_for_per_step(layer: keras.Layer) -> None:
    """For steps that are vectors, where a layer over rows would find no row, or one of them all."""
    first = layer.layers[0] if isinstance(layer, keras.Sequential) and layer.layers else layer
    if isinstance(first, layers.Flatten | layers.Reshape):
        return
    if instead := _for_rows(first):
        raise ValueError(
            f"`layer` must treat each step alone; for one that reads along a row, use {instead}. "
            f"Received: the {type(first).__name__} `{first.name}`"
        )


def _instead_of(layer: keras.Layer) -> str | None:
    return next((name for kind, name in _UNMASKED.items() if isinstance(layer, kind)), None)


def _for_rows(layer: keras.Layer) -> str | None:
    """What a layer that reads along a row needs, or None if it isn't known to."""
    inputs = layer.inputs if is_graph(layer) else []
    if getattr(layer, "_reads_rows", False) or any(map(is_ragged, inputs)):
        return "it with no wrapper"
    if follows_mask(layer) or any(len(x.shape) > 2 and x.shape[1] is None for x in inputs):
        return "`OnPadded`"
    return _instead_of(layer)
