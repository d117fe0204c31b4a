"""Convolution over the rows of a ragged batch, by the direct product or by Winograd's tiles."""

import tensorflow as tf

from tfops._core.rows import checked_splits, lengths_of, splits_of, with_innermost
from tfops._ops.conv import direct, winograd
from tfops._ops.conv.window import Window


def convolve(
    x: tf.RaggedTensor, filter: tf.Tensor, padding: tf.Tensor | None, window: Window
) -> tf.RaggedTensor:
    """`filter` is `[size, features, filters]`."""
    splits = checked_splits("x", x)
    if padding is None and winograd.suits(filter, window):
        values = winograd.convolve(x.flat_values, splits, filter, window)
    else:
        values = direct.convolve(x.flat_values, splits, filter, padding, window)
    if window.keeps_lengths:
        return x.with_flat_values(values)
    return with_innermost(x, values, splits_of(window.output_length(lengths_of(splits))))
