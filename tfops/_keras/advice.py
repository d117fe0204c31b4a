"""Telling from its class that a layer is in the wrong wrapper, and what to use in its place."""

import inspect

import keras
from keras import layers

from tfops._keras.shapes import is_ragged
from tfops._keras.stepwise import takes_step_mask
from tfops._keras.sublayers import is_graph
from tfops._keras.wrapper import unwrapped

# Layers that read a whole sequence, and respect a mask.
MASKED = (
    layers.RNN,
    layers.Bidirectional,
    layers.Attention,
    layers.MultiHeadAttention,
    layers.GroupQueryAttention,
    layers.TimeDistributed,
    layers.GlobalAveragePooling1D,
)
# Layers that read along a sequence, and would take the padding for real steps.
_UNMASKED = {
    layers.Conv1D: "`SequenceConv`",
    (layers.DepthwiseConv1D, layers.SeparableConv1D): "`SequenceConv(groups=)`",
    (layers.MaxPooling1D, layers.AveragePooling1D): "`SequenceWindowPool`",
    layers.GlobalMaxPooling1D: "`SequencePool`",
    (layers.Flatten, layers.Reshape): "`PerStep` or `RaggedReshape` for each step's features",
}
# Other layers that tfops has its own form of.
_REPLACED = {
    layers.Conv1DTranspose: "`SequenceConvTranspose`",
    layers.UpSampling1D: "`SequenceUpSampling`",
    layers.ZeroPadding1D: "`SequencePad`",
    layers.GlobalAveragePooling1D: "`SequencePool`",
}


def check_for_on_padded(layer: keras.Layer) -> None:
    follows = layer.supports_masking or "mask" in inspect.signature(layer.call).parameters
    if (instead := _instead_of(layer)) and not follows:  # a subclass may handle masks
        raise ValueError(
            f"`layer` must follow a mask, or it takes the padding for real steps; use {instead}. "
            f"Received: the {type(layer).__name__} `{layer.name}`"
        )


def check_for_per_step(layer: keras.Layer) -> None:
    """Refuse a layer that reads along a sequence. Call this only when the steps are vectors.

    Inside PerStep such a layer would find no sequence axis, or treat all the steps as one sequence.
    """
    first = layer.layers[0] if isinstance(layer, keras.Sequential) and layer.layers else layer
    if isinstance(first, layers.Flatten | layers.Reshape):
        return
    if instead := _for_rows(first):
        raise ValueError(
            f"`layer` must treat each step alone; for one that reads along a row, use {instead}. "
            f"Received: the {type(first).__name__} `{first.name}`"
        )


def for_ragged_rows(layer: keras.Layer) -> str:
    """What to do about one of Keras's layers that has failed on ragged rows."""
    if isinstance(layer, layers.SpatialDropout1D):
        return "wrap it in `OnPadded`"
    if instead := _instead_of(layer) or _REPLACED.get(type(layer)):
        return f"use {instead} in its place"
    if isinstance(unwrapped(layer), MASKED):
        return "wrap it in `OnPadded`"
    if isinstance(layer, keras.Layer) and takes_step_mask(layer):
        return "wrap it in `PerStep`"
    return "wrap it in `PerStep` if it treats each step alone, and otherwise in `OnPadded`"


def _instead_of(layer: keras.Layer) -> str | None:
    return next((name for kind, name in _UNMASKED.items() if isinstance(layer, kind)), None)


def _for_rows(layer: keras.Layer) -> str | None:
    """What a layer that reads along a row needs, or None if it isn't known to."""
    inputs = layer.inputs if is_graph(layer) else []
    if getattr(layer, "_reads_rows", False) or any(map(is_ragged, inputs)):
        return "it with no wrapper"
    if isinstance(unwrapped(layer), MASKED) or any(
        len(x.shape) > 2 and x.shape[1] is None for x in inputs
    ):
        return "`OnPadded`"
    return _instead_of(layer)
