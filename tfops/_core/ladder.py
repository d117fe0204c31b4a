"""Rounding lengths up to a ladder of sizes, so that XLA sees few shapes.

Take a length from a shape or a `reduce_sum`, never from the end of a `cumsum`: inside a caller's
own XLA function it must be a constant, and XLA can't evaluate a `cumsum` while it compiles.
"""

import functools

import numpy as np
import tensorflow as tf

from tfops._core.xla import xla_enabled

SMALLEST = 64


@functools.cache
def _ladder(rungs: int, smallest: int) -> np.ndarray:
    sizes = np.ceil(np.outer(2.0 ** np.arange(31), 1 + np.arange(rungs) / rungs))
    return np.unique(sizes.clip(smallest, tf.int32.max)).astype("int32")


def round_up(length: tf.Tensor, rungs: int = 8, smallest: int = SMALLEST) -> tf.Tensor:
    """The first size from `length` on, of a ladder with `rungs` sizes for each doubling."""
    if not xla_enabled():
        return length
    sizes = tf.constant(_ladder(rungs, smallest))
    return tf.reduce_min(tf.where(sizes >= length, sizes, tf.int32.max))


def size_for(steps: tf.Tensor) -> tf.Tensor:
    """The size that holds `steps` and one spare slot, which kernels read as zeros."""
    return round_up(steps + 1)


def sizes_for(steps: tf.Tensor, groups: tf.Tensor, width: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Sizes, each with a spare slot, for `steps` and for their `groups` of up to `width` steps.

    Each row ends on a partial group, so the same steps make more groups in shorter rows: 1,000
    steps in groups of 4 make 250 groups in one row, and 1,000 in rows of one step. To stay within 8
    shapes for each doubling of the steps (`width` up to 4), the groups get a ladder of 4 rungs, and
    of only one where the rows are short.
    """
    fewest_groups = steps // width + 1
    needed_groups = tf.maximum(groups + 1, fewest_groups)
    rows_are_long = 2 * needed_groups <= 3 * fewest_groups
    group_size = tf.where(rows_are_long, round_up(needed_groups, 4), round_up(needed_groups, 1))
    # The steps' size follows from the groups', so that the pair varies as one. Short rows would
    # make it far too large, so it stops at the next power of two.
    next_power = round_up(steps + 1, 1)
    full_groups = tf.minimum(group_size, next_power // width + 1)  # so that the product fits int32
    return tf.minimum(full_groups * width, next_power), group_size


def pad_to(x: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Lengthen the first axis to `size` with zeros."""
    padded = tf.pad(x, [[0, size - tf.shape(x)[0]]] + [[0, 0]] * (x.shape.rank - 1))
    padded.set_shape([None, *x.shape[1:]])
    return padded


def trim_to(x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Shorten the first axis without a copy. Its gradient is zero in the slots cut off."""
    trimmed = tf.slice(x, [0] * x.shape.rank, [length] + [-1] * (x.shape.rank - 1))
    trimmed.set_shape([None, *x.shape[1:]])
    return trimmed
