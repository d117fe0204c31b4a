"""Convolution over the rows of a ragged batch."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops.raw import _checks, _winograd
from tfops.raw._kernel import accumulator, kernel, op, with_gradient
from tfops.raw._ladder import pad_to, size_for, sizes_for, trim_to
from tfops.raw._rows import checked_splits, lengths_of, slots_of, splits_of, spread, with_innermost
from tfops.raw._window import Reads, Window, check_start, check_window


@op
def sequence_conv(
    x: tf.RaggedTensor,
    filter: Any,
    padding_data: Any = None,
    *,
    context_length: int = 3,
    context_start: int = 0,
    context_stride: int = 1,
    dilation: int = 1,
) -> tf.RaggedTensor:
    """Convolve each innermost row of a ragged batch on its own.

    Output step `t` joins the steps `j = t * context_stride + context_start + k * dilation`, for
    `k = 0 .. context_length - 1`, and multiplies them by `filter`.

    Args:
        x: `[rows, (steps), features]`, or nested rows such as `[rows, (sentences), (steps), ...]`.
        filter: `[context_length * features, filters]`.
        padding_data: `[up + down, features]`, read outside a row in place of zeros, where
            `up = max(0, -context_start)` and
            `down = max(0, context_start + (context_length - 1) * dilation)`. In a row of `n` steps,
            `j < 0` reads its row `up + j`, and `j >= n` its row `up + j - n`.
        context_length: The number of steps in a window.
        context_start: The offset of a window's first step. Negative is the past.
        context_stride: The distance between windows.
        dilation: The distance between the steps of a window.

    Returns:
        `[rows, (ceil(steps / context_stride)), filters]`.

    >>> x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv(x, tf.ones([3, 1]), context_start=-1).to_list()
    [[[3.0], [6.0], [5.0]], [[4.0]]]
    """
    x = _checks.ragged_batch("x", x)
    names = ("context_length", "context_stride", "dilation")
    window = check_window(names, context_length, context_stride, dilation)
    window = check_start(window, context_start)
    features = x.shape[-1]
    filter = _checks.weights("filter", filter, x.dtype)
    if filter.shape.rank != 2 or filter.shape[0] != window.size * features or not filter.shape[1]:
        raise ValueError(
            "`filter` must have shape [context_length * features, filters], here "
            f"[{window.size} * {features}, filters]. Received: shape {filter.shape}"
        )
    if padding_data is not None:
        padding_data = _checks.weights("padding_data", padding_data, x.dtype)
        if window.up + window.down == 0:
            raise ValueError(
                "`padding_data` must be None when the window never leaves the row. Received: shape "
                f"{padding_data.shape} with context_length=1 and context_start=0"
            )
        if padding_data.shape.as_list() != [window.up + window.down, features]:
            raise ValueError(
                "`padding_data` must have shape [up + down, features], here "
                f"[{window.up} + {window.down}, {features}]. Received: shape {padding_data.shape}"
            )
    filter = tf.reshape(filter, [window.size, features, filter.shape[1]])
    return convolve(x, filter, padding_data, window)


def convolve(
    x: tf.RaggedTensor, filter: tf.Tensor, padding: tf.Tensor | None, window: Window
) -> tf.RaggedTensor:
    """`sequence_conv` with a checked `[size, features, filters]` filter and any `Window`."""
    if x.flat_values.shape.rank != 2:
        raise ValueError(f"`x` must have one axis of features. Received: shape {x.shape}")
    splits = checked_splits("x", x)
    if padding is None and _winograd.suits(filter, window):
        return x.with_flat_values(_winograd.convolve(x.flat_values, splits, filter, window))
    values, out_splits = _convolve(x.flat_values, splits, filter, padding, window)
    if window.keeps_lengths:
        return x.with_flat_values(values)
    return with_innermost(x, values, out_splits)


def _convolve(
    x: tf.Tensor, splits: tf.Tensor, filter: tf.Tensor, padding: tf.Tensor | None, window: Window
) -> tuple[tf.Tensor, tf.Tensor]:
    total = tf.shape(x)[0]
    if window.keeps_lengths:
        size, out_splits, out_total = size_for(total), splits, total
        slots = slots_of(splits, size)
        reads = Reads(slots.step + window.start, slots.begin, slots.length)
        readers = reads._replace(anchor=slots.step - window.start)
    else:
        lengths = lengths_of(splits)
        starts, out_lengths = window.starts(lengths), window.output_length(lengths)
        out_splits, out_total = splits_of(out_lengths), tf.reduce_sum(out_lengths)
        size, out_size = sizes_for(total, out_total, window.stride)
        slots, outputs = slots_of(splits, size), slots_of(out_splits, out_size)
        reads = Reads(
            tf.minimum(outputs.step, outputs.length) * window.stride + spread(starts, outputs.row),
            tf.gather(splits, outputs.row),
            spread(lengths, outputs.row),
        )
        readers = Reads(
            slots.step - spread(starts, slots.row),
            tf.gather(out_splits, slots.row),
            spread(out_lengths, slots.row),
        )
    source, padded = pad_to(x, size), padding is not None
    if padded:
        source = tf.concat([padding, source], 0)

    def forward(source: tf.Tensor, filter: tf.Tensor) -> tuple[tf.Tensor, tuple[()]]:
        return _conv(source, filter, reads, window=window, padded=padded), ()

    def backward(g: tf.Tensor, source: tf.Tensor, filter: tf.Tensor) -> Any:
        return _conv_gradient(g, source, filter, reads, readers, window=window, padded=padded)

    return trim_to(with_gradient(forward, backward, source, filter), out_total), out_splits


def _taps(source: tf.Tensor, reads: Reads, window: Window, padded: bool) -> tf.Tensor:
    """`[outputs, size]` indices into `source`, which begins with the padding's rows if `padded`."""
    steps = reads.steps(np.arange(window.size) * window.dilation)
    if not padded:
        return reads.indices(steps, source)
    rows, length = window.up + window.down, reads.length[:, None]
    inside = rows + reads.begin[:, None] + steps
    outside = tf.clip_by_value(window.up + tf.where(steps < 0, steps, steps - length), 0, rows - 1)
    return tf.where((steps >= 0) & (steps < length), inside, outside)


@kernel
def _conv(
    source: tf.Tensor, filter: tf.Tensor, reads: Reads, *, window: Window, padded: bool
) -> tf.Tensor:
    """Gather the windows and multiply, or the other way round if that moves fewer values."""
    features, filters = filter.shape[1:]
    taps = _taps(source, reads, window, padded)
    if features <= filters or window.stride > 1:
        windows = tf.reshape(tf.gather(source, taps), [-1, window.size * features])
        return windows @ tf.reshape(filter, [-1, filters])
    products = source @ tf.reshape(tf.transpose(filter, [1, 0, 2]), [features, -1])
    terms = tf.gather(
        tf.reshape(products, [-1, filters]), taps * window.size + tf.range(window.size)
    )
    return tf.cast(tf.reduce_sum(tf.cast(terms, accumulator(source.dtype)), 1), source.dtype)


@kernel
def _conv_gradient(
    g: tf.Tensor,
    source: tf.Tensor,
    filter: tf.Tensor,
    reads: Reads,
    readers: Reads,
    *,
    window: Window,
    padded: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each step gathers the gradients of the outputs that read it, one for each tap.

    Both gradients are products with that one array, so the input's windows are never needed again.
    """
    features, filters = filter.shape[1:]
    steps = readers.steps(np.arange(window.size) * -window.dilation)
    if window.stride > 1:
        steps = tf.where(tf.equal(steps % window.stride, 0), steps // window.stride, -1)
    received = tf.gather(g, readers.indices(steps, g))
    if padded:  # many outputs read each row of the padding, so these are sums
        rows = window.up + window.down
        cells = tf.minimum(_taps(source, reads, window, padded), rows) * window.size
        each_tap = tf.tile(tf.cast(g, accumulator(g.dtype))[:, None], [1, window.size, 1])
        sums = tf.math.unsorted_segment_sum(
            each_tap, cells + tf.range(window.size), (rows + 1) * window.size
        )
        sums = tf.reshape(tf.cast(sums, g.dtype), [rows + 1, window.size, filters])
        received = tf.concat([sums[:rows], received], 0)
    received = tf.reshape(received, [-1, window.size * filters])
    d_source = received @ tf.reshape(tf.transpose(filter, [0, 2, 1]), [-1, features])
    d_filter = tf.reshape(tf.matmul(source, received, transpose_a=True), [features, -1, filters])
    return d_source, tf.transpose(d_filter, [1, 0, 2])
