"""The sequence convolution as one product of the windows and the filter."""

import numpy as np
import tensorflow as tf

from tfops._core.kernel import kernel
from tfops._core.op import Op
from tfops._core.precision import accumulator
from tfops._core.rows import grouped_slots, lengths_of, slots_of, splits_of, spread
from tfops._ops.conv.window import Reads, Window


def convolve(
    x: tf.Tensor, splits: tf.Tensor, filter: tf.Tensor, padding: tf.Tensor | None, window: Window
) -> tf.Tensor:
    """Convolve the flat values `x`."""
    if window.keeps_lengths:
        slots, outputs_kept = slots_of(x, splits), tf.shape(x)[0]
        reads = Reads(slots.step + window.start, slots.begin, slots.length)
        readers = reads._replace(anchor=slots.step - window.start)
    else:
        lengths = lengths_of(splits)
        starts, out_lengths = window.starts(lengths), window.output_length(lengths)
        outputs_kept = tf.reduce_sum(out_lengths)
        slots, outputs = grouped_slots(x, splits, out_lengths, window.stride)
        reads = Reads(
            tf.minimum(outputs.step, outputs.length) * window.stride + spread(starts, outputs.row),
            tf.gather(splits, outputs.row),
            spread(lengths, outputs.row),
        )
        readers = Reads(
            slots.step - spread(starts, slots.row),
            tf.gather(splits_of(out_lengths), slots.row),
            spread(out_lengths, slots.row),
        )
    source, size = x, slots.size
    if padding is not None:
        source, size = tf.concat([padding, x], 0), size + padding.shape[0]
    return Op(_conv, _conv_gradient).on_slots(
        source,
        filter,
        size=size,
        keep=outputs_kept,
        layout=(reads, readers),
        window=window,
        padded=padding is not None,
    )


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
    source: tf.Tensor, filter: tf.Tensor, reads: Reads, _: Reads, *, window: Window, padded: bool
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
