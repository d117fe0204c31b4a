"""Which steps each output reads through its taps, the places of its window, and the reverse."""

import numpy as np
import tensorflow as tf

from tfops._core.indexing import on_host
from tfops._ops.window import Window, reads_of_outputs, reads_of_steps


@on_host
def steps_read(splits: tf.Tensor, total: tf.Tensor, window: Window, padded: bool) -> tf.Tensor:
    """`[outputs, size]`: the steps that each output reads, after the padding's rows if `padded`."""
    reads = reads_of_outputs(splits, total, window)
    steps = reads.steps(np.arange(window.size) * window.dilation)
    if not padded:
        return tf.transpose(reads.indices(steps, total))
    inside = window.up + window.down + reads.begin + steps
    outside = window.up + tf.where(steps < 0, steps, steps - reads.length)
    outside = tf.minimum(outside, window.up + window.down - 1)  # for the slots of a spare row
    return tf.transpose(tf.where((steps >= 0) & (steps < reads.length), inside, outside))


@on_host
def products_read(steps: tf.Tensor) -> tf.Tensor:
    """Where the product of each tap and its step lies, among `total * size` of them."""
    size = steps.shape[1]
    return steps * size + np.arange(size, dtype="int32")


@on_host
def readers(splits: tf.Tensor, total: tf.Tensor, outputs: tf.Tensor, window: Window) -> tf.Tensor:
    """`[steps, size]`: the output whose k-th tap reads each step, or `outputs` for none."""
    reads = reads_of_steps(splits, total, window)
    steps = reads.steps(np.arange(window.size) * -window.dilation)
    if window.stride > 1:
        steps = tf.where(tf.equal(steps % window.stride, 0), steps // window.stride, -1)
    return tf.transpose(reads.indices(steps, outputs))


@on_host
def own_if_read(readers: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Each step's own index, or the number of steps if no output reads it."""
    total = tf.shape(readers)[0]
    return tf.where(tf.reduce_min(readers, 1) < outputs, tf.range(total), total)
