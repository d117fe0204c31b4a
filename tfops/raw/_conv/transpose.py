"""Transposed convolution over the rows of a ragged batch."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import resized
from tfops._core.room import has_room, ragged_op
from tfops.raw._conv.gathered import TRANSPOSED
from tfops.raw._sequence_up_sampling import lengthening
from tfops.raw._windows import Window, check_window, output_sizes


@ragged_op
def sequence_conv_transpose(
    x: tf.RaggedTensor,
    filter: Any,
    like: tf.RaggedTensor | None = None,
    *,
    strides: int = 1,
    dilation: int = 1,
) -> tf.RaggedTensor:
    """Keras's `Conv1DTranspose(padding="same")` on each innermost row alone.

    Args:
        x: `[rows, (steps), features]`, or nested rows.
        filter: `[size, filters, features]`.
        like: Ragged rows whose lengths the result is cut to, at its end. Each length, divided by
            `strides` and rounded up, must be that of the row in `x`. Its values aren't read.
        strides: How many times longer each row becomes.
        dilation: The distance between the steps that one input reaches.

    Returns:
        `[rows, (steps * strides), filters]`, or the rows of `like`.

    >>> x = tf.ragged.constant([[[1.0], [2.0]], [[3.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv_transpose(x, tf.ones([3, 1, 1]), strides=2).to_list()
    [[[1.0], [1.0], [3.0], [2.0]], [[3.0], [3.0]]]
    """
    x = checks.ragged_batch("x", x)
    if x.flat_values.shape.rank != 2:
        raise ValueError(f"`x` must have one axis of features. Received: shape {x.shape}")
    shape = [None, None, x.shape[-1]]
    filter = checks.shaped("filter", filter, x.dtype, shape, "[size, filters, features]")
    names = ("filter.shape[0]", "strides", "dilation")
    window = transposed_window(check_window(names, filter.shape[0], strides, dilation))
    return convolve_transposed(x, like, filter, window=window)


def transposed_window(window: Window) -> Window:
    """Where "same" padding puts the windows of a row whose length is a multiple of the stride."""
    start = -(max(window.span - window.stride, 0) // 2)
    return Window(window.size, start, window.stride, window.dilation)


@lengthening
def convolve_transposed(
    x: tf.Tensor, filter: tf.Tensor, splits: tf.Tensor, total: tf.Tensor, window: Window
) -> tf.Tensor:
    if has_room():  # `x` stands for the outputs of a convolution, so it needs their number of slots
        x = resized(x, output_sizes(splits, total, window)[1])
    return TRANSPOSED(x, filter, layout=(splits, total), window=window)
