"""Telling from its class that a layer is in the wrong wrapper, and what to use in its place."""

import inspect

import keras
from keras import layers

from tfops._core.warn import warn
from tfops._keras.quirks.copying import is_graph
from tfops._keras.quirks.sublayers import sublayers
from tfops._keras.shapes import is_ragged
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
_CONVOLUTIONS = (layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D)
_READS_PADDING = (
    *_CONVOLUTIONS,
    layers.Conv1DTranspose,
    layers.UpSampling1D,
    layers.ZeroPadding1D,
    layers.Cropping1D,
    layers.MaxPooling1D,
    layers.AveragePooling1D,
    layers.GlobalMaxPooling1D,
    layers.GroupNormalization,
)


def check_for_on_padded(layer: keras.Layer) -> None:
    follows = layer.supports_masking or "mask" in inspect.signature(layer.call).parameters
    if (instead := _instead_of(layer)) and not follows:  # a subclass may handle masks
        raise ValueError(
            f"`layer` must follow a mask, or it takes the padding for real steps; use {instead}. "
            f"Received: the {type(layer).__name__} `{layer.name}`"
        )


def warn_if_padding_is_read(layer: keras.Layer) -> None:
    if found := _padding_reader(layer):
        warn(
            f"The {type(found).__name__} `{found.name}` in an OnPadded takes the padding for real "
            "steps, so a sequence's outputs depend on the longest sequence in its batch. Use a "
            "layer of tfops in its place, outside the OnPadded. `tfops.check_rows` tests a model."
        )


def _padding_reader(layer: keras.Layer) -> keras.Layer | None:
    """The first of Keras's own layers in `layer` that is known to read the padding at the end."""
    if isinstance(layer, layers.TimeDistributed) or hasattr(layer, "_reads_rows"):
        return None  # these don't show the padded steps to the layers inside them
    if type(layer) in _CONVOLUTIONS and (layer.kernel_size == (1,) or layer.padding == "causal"):
        return None
    if type(layer) in _READS_PADDING:
        return layer
    return next(filter(None, map(_padding_reader, sublayers(layer))), None)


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
