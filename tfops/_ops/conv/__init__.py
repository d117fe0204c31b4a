"""Convolution over the rows of a ragged batch, as one product of the windows and the filter.

In both passes `x` holds the flat values, and `filter` is `[size, features of a group, filters]`.
The other arguments are the trainable padding, if there is any, and the row splits.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host
from tfops._core.kernel import Gather, Items, Source, kernel
from tfops._core.op import Op
from tfops._core.precision import widened
from tfops._core.sums import CHUNK, few_sums, outer_total
from tfops._ops.conv import grouped
from tfops._ops.window import Window, over_windows, reads_of_outputs, reads_of_steps

MULTIPLY_FIRST = 2  # from this many times more features than filters


def group_width(groups: Any, channels: int, what: str) -> int:
    """How many of the `channels` each group has."""
    if channels % checks.integer("groups", groups, 1):
        raise ValueError(f"`groups` must divide {what}. Received: groups={groups} for {channels}")
    return channels // int(groups)


@over_windows
def convolve(
    x: tf.Tensor, splits: tf.Tensor, filter: tf.Tensor, *padding: tf.Tensor, window: Window
) -> tf.Tensor:
    """`filter` is `[size * features of a group, filters]`."""
    filter = tf.reshape(filter, [window.size, filter.shape[0] // window.size, filter.shape[1]])
    return Op(_forward, _backward)(x, filter, *padding, layout=(splits,), window=window)


def _forward(x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, window: Window) -> tf.Tensor:
    *padding, splits = others
    taps = _taps(splits, tf.shape(x)[0], window, padded=bool(padding))
    return _apply(Source.of(tf.concat([*padding, x], 0) if padding else x), taps, filter, window)


def _backward(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, window: Window
) -> list[tf.Tensor]:
    """Each step gathers the gradients of the outputs that read it, one for each tap.

    Both gradients are products with that one array, so the input's windows are never needed again.
    """
    splits, total, outputs = others[-1], tf.shape(x)[0], tf.shape(g)[0]
    readers = _readers(splits, total, outputs, window)
    # Zero times an unread NaN would spoil the filter's gradient, so such a step is read as zeros.
    steps = x if window.reads_every_step else Gather(Source.of(x), _read(readers, outputs))
    gradients = _gradients if filter.shape[1] == x.shape[1] else grouped.gradients
    d_x, d_filter = gradients([Gather(Source.of(g), readers), steps], filter)
    if len(others) == 1:
        return [d_x, d_filter]
    # Many outputs read each row of the padding, so what those receive are sums.
    padding, cells = others[0], _padding_cells(splits, total, window)
    rows, each_tap = padding.shape[0], tf.tile(widened(g)[:, None], [1, window.size, 1])
    sums = few_sums(each_tap, cells, (rows + 1) * window.size, max(CHUNK, rows))
    received = tf.reshape(tf.cast(sums, g.dtype), [rows + 1, window.size, g.shape[1]])[:rows]
    read = Gather(Source.of(padding), _read_padding(cells, rows))
    d_padding, through_padding = gradients([received, read], filter)
    return [d_x, d_filter + through_padding, d_padding]


@on_host
def _read(readers: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Each step's own index, or the number of steps if no output reads it."""
    total = tf.shape(readers)[0]
    return tf.where(tf.reduce_min(readers, 1) < outputs, tf.range(total), total)


@on_host
def _read_padding(cells: tf.Tensor, rows: int) -> tf.Tensor:
    """`_read` for the rows of the padding."""
    taps = tf.math.unsorted_segment_sum(tf.ones_like(cells), cells // cells.shape[1], rows + 1)
    return tf.where(taps[:-1] > 0, tf.range(rows), rows)


def _apply(source: Source, taps: tf.Tensor, filter: tf.Tensor, window: Window) -> tf.Tensor:
    """Gather the windows and multiply, or the other way round if that moves far fewer values."""
    size, features, filters = filter.shape
    if features != source.values.shape[1]:
        return grouped.apply(Gather(source, taps), filter)
    if features < MULTIPLY_FIRST * filters or window.stride > 1:
        return _conv.map([Gather(source, taps)], tf.reshape(filter, [size * features, filters]))[0]
    by_tap = tf.reshape(tf.transpose(filter, [1, 0, 2]), [features, size * filters])
    [products] = _conv.map([source.values], by_tap)
    cells = on_host(_cells)(taps, source.total, size)
    terms = Source.of(tf.reshape(products, [-1, filters])).take(cells)
    return tf.cast(tf.reduce_sum(widened(terms), 1), filter.dtype)


def _gradients(items: Items, filter: tf.Tensor) -> list[tf.Tensor]:
    return _conv_gradient.map(items, filter, summed=True)


def _cells(taps: tf.Tensor, total: tf.Tensor, size: int) -> tf.Tensor:
    """Where each tap's product lies in `[total * size]`."""
    return tf.minimum(taps * size + tf.range(size), total * size)


@kernel()
def _conv(windows: tf.Tensor, filter: tf.Tensor) -> tf.Tensor:
    return tf.reshape(windows, [tf.shape(windows)[0], filter.shape[0]]) @ filter


@kernel()
def _conv_gradient(received: tf.Tensor, x: tf.Tensor, filter: tf.Tensor) -> list[tf.Tensor]:
    size, features, filters = filter.shape
    received = tf.reshape(received, [-1, size * filters])
    by_tap = tf.reshape(tf.transpose(filter, [1, 0, 2]), [features, size * filters])
    d_filter = tf.reshape(outer_total(x, received), [features, size, filters])
    return [tf.matmul(received, by_tap, transpose_b=True), tf.transpose(d_filter, [1, 0, 2])]


@on_host
def _taps(splits: tf.Tensor, total: tf.Tensor, window: Window, padded: bool) -> tf.Tensor:
    """`[outputs, size]`: the steps that each output reads, after the padding's rows if `padded`."""
    reads = reads_of_outputs(splits, total, window)
    steps = reads.steps(np.arange(window.size) * window.dilation)
    if not padded:
        return tf.transpose(reads.indices(steps, total))
    inside = window.up + window.down + reads.begin + steps
    outside = window.up + tf.where(steps < 0, steps, steps - reads.length)
    return tf.transpose(tf.where((steps >= 0) & (steps < reads.length), inside, outside))


@on_host
def _padding_cells(splits: tf.Tensor, total: tf.Tensor, window: Window) -> tf.Tensor:
    """Each tap's place in `[padding rows + 1, size]`. The last row is for taps inside the rows."""
    row = tf.minimum(_taps(splits, total, window, padded=True), window.up + window.down)
    return row * window.size + tf.range(window.size)


@on_host
def _readers(splits: tf.Tensor, total: tf.Tensor, outputs: tf.Tensor, window: Window) -> tf.Tensor:
    """`[steps, size]`: the output whose k-th tap reads each step, or `outputs` for none."""
    reads = reads_of_steps(splits, total, window)
    steps = reads.steps(np.arange(window.size) * -window.dilation)
    if window.stride > 1:
        steps = tf.where(tf.equal(steps % window.stride, 0), steps // window.stride, -1)
    return tf.transpose(reads.indices(steps, outputs))
