"""Convolution by gathers and matrix products, in two designs that differ in what they gather.

Neither design keeps its windows for the backward pass. The input's gradient and the filter's come
from separate ops, so a graph drops the one that nobody asked for.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core.indexing import on_host, widened, with_filler
from tfops._core.kernel import Gather
from tfops._core.op import Op
from tfops._core.sums import CHUNK, few_sums
from tfops.raw._conv import products
from tfops.raw._windows import Reads, Window, reads_of_outputs, reads_of_steps

MULTIPLY_FIRST = 2  # from this many times more features than filters


def _windows(x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, window: Window) -> tf.Tensor:
    *padding, splits = others
    read = _steps_read(splits, tf.shape(x)[0], window, padded=bool(padding))
    return products.of_windows(_gathered(x, padding, read), filter, _groups(x, filter))


def _windows_backward(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, window: Window
) -> list[tf.Tensor]:
    *padding, splits = others
    read = _steps_read(splits, tf.shape(x)[0], window, padded=bool(padding))
    rows, groups = window.up + window.down if padding else 0, _groups(x, filter)
    d_filter = products.to_filter(_gathered(x, padding, read), g, filter, groups)
    d_windows = widened(products.to_windows(g, filter, groups))
    d_x = tf.math.unsorted_segment_sum(d_windows, read, rows + tf.shape(x)[0] + 1)[rows:-1]
    gradients = [tf.cast(d_x, x.dtype), d_filter]
    if padding:  # many outputs read each of its rows, so those sums are taken in chunks
        sums = few_sums(d_windows, on_host(tf.minimum)(read, rows), rows + 1, max(CHUNK, rows))
        gradients.append(tf.cast(sums[:rows], x.dtype))
    return gradients


def _steps(x: tf.Tensor, filter: tf.Tensor, splits: tf.Tensor, *, window: Window) -> tf.Tensor:
    """With few filters it moves less to multiply every step by every tap, and gather after."""
    read, groups = _steps_read(splits, tf.shape(x)[0], window, False), _groups(x, filter)
    if x.shape[1] < MULTIPLY_FIRST * window.stride * filter.shape[2]:
        return products.of_windows(_gathered(x, [], read), filter, groups)
    terms = products.to_windows(with_filler(x), products.transposed(filter, groups), groups)
    terms = tf.gather(tf.reshape(terms, [-1, filter.shape[2]]), _products_read(read))
    return tf.cast(tf.reduce_sum(widened(terms), 1), x.dtype)


def _steps_backward(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, splits: tf.Tensor, *, window: Window
) -> list[tf.Tensor]:
    """Each step gathers the gradients of the outputs that read it, one for each tap."""
    outputs, groups = tf.shape(g)[0], _groups(x, filter)
    readers = _readers(splits, tf.shape(x)[0], outputs, window)
    received, back = Gather(g, readers), products.transposed(filter, groups)
    # Zero times an unread NaN would spoil the filter's gradient, so such a step is read as zeros.
    steps = x if window.reads_every_step else _gathered(x, [], own_if_read(readers, outputs))
    d_back = products.to_filter(received, steps, back, groups)
    return [products.of_windows(received, back, groups), products.transposed(d_back, groups)]


# Both passes gather `size * features` values for each output.
BY_OUTPUTS = Op(_windows, _windows_backward)
# The backward pass gathers `size * filters` gradients for each step.
BY_STEPS = Op(_steps, _steps_backward)


def _groups(x: tf.Tensor, filter: tf.Tensor) -> int:
    return x.shape[1] // filter.shape[1]


def _gathered(x: tf.Tensor, padding: list[tf.Tensor], read: tf.Tensor) -> Gather:
    return Gather(tf.concat([*padding, x], 0) if padding else x, read)


# Which steps each output reads through its taps, the places of its window, and the reverse.


@on_host
def _steps_read(splits: tf.Tensor, total: tf.Tensor, window: Window, padded: bool) -> tf.Tensor:
    reads = reads_of_outputs(splits, total, window)
    return slots_read(reads, np.arange(window.size) * window.dilation, total, window, padded)


def slots_read(
    reads: Reads, offsets: Any, total: tf.Tensor, window: Window, padded: bool
) -> tf.Tensor:
    """`[outputs, offsets]`: the steps that each reads, after the padding's rows if `padded`."""
    steps = reads.steps(offsets)
    if not padded:
        return tf.transpose(reads.indices(steps, total))
    inside = window.up + window.down + reads.begin + steps
    outside = window.up + tf.where(steps < 0, steps, steps - reads.length)
    outside = tf.minimum(outside, window.up + window.down - 1)  # for filler
    return tf.transpose(tf.where((steps >= 0) & (steps < reads.length), inside, outside))


@on_host
def _products_read(steps: tf.Tensor) -> tf.Tensor:
    """Where the product of each tap and its step lies, among `total * size` of them."""
    size = steps.shape[1]
    return steps * size + np.arange(size, dtype="int32")


@on_host
def _readers(splits: tf.Tensor, total: tf.Tensor, outputs: tf.Tensor, window: Window) -> tf.Tensor:
    return readers_of(reads_of_steps(splits, total, window), outputs, window)


def readers_of(reads: Reads, outputs: tf.Tensor, window: Window) -> tf.Tensor:
    """`[steps, size]`: the output whose k-th tap reads each step, or `outputs` for none."""
    steps = reads.steps(np.arange(window.size) * -window.dilation)
    if window.stride > 1:
        steps = tf.where(tf.equal(steps % window.stride, 0), steps // window.stride, -1)
    return tf.transpose(reads.indices(steps, outputs))


@on_host
def own_if_read(readers: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Each step's own index, or the number of steps if no output reads it."""
    total = tf.shape(readers)[0]
    return tf.where(tf.reduce_min(readers, 1) < outputs, tf.range(total), total)
