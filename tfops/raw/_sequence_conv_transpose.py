"""Transposed convolution over the rows of a ragged batch."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.upsample import convolve_transposed, transposed_window
from tfops._ops.window import check_window


@no_autograph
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
    filter = checks.weights("filter", filter, x.dtype)
    if filter.shape.rank != 3 or filter.shape[2] != x.shape[-1] or not filter.shape.num_elements():
        raise ValueError(
            f"`filter` must have shape [size, filters, features], here with {x.shape[-1]} "
            f"features. Received: shape {filter.shape}"
        )
    names = ("filter.shape[0]", "strides", "dilation")
    window = transposed_window(check_window(names, filter.shape[0], strides, dilation))
    return convolve_transposed(x, like, filter, window=window)
