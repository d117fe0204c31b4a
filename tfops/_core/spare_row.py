"""Rows whose shapes don't depend on a mask, so that XLA compiles a whole model only once.

A padded batch becomes a ragged one with as many slots as it had, and one row more. That spare row
has zeros in place of the masked steps:

    padded    a b .        ragged    a b | c d e | 0
              c d e

The ops treat it as any other row, and no value reaches another row. Its results are dropped.
"""

import math
from typing import Any

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import aligned, with_shape


def has_spare_row() -> bool:
    """Whether the rows of the op in progress end with a spare one."""
    return mode.current().has_spare_row


def with_spare_row(values: tf.Tensor, splits: tf.Tensor) -> tf.RaggedTensor:
    """The rows of `splits`, and one more that holds the rest of the `values`."""
    splits = tf.concat([splits, tf.shape(values, splits.dtype)[:1]], 0)
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def padded_length(splits: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """The number of steps in a row of the padded batch, from shapes alone."""
    return total // tf.maximum(tf.size(splits) - 2, 1)


def ordinary(flags: tf.Tensor) -> tf.Tensor:
    """A flag for each row, with that of a spare row made false."""
    return tf.pad(flags[:-1], [[0, 1]]) if has_spare_row() else flags


def real_slots(rows: tf.RaggedTensor) -> tf.Tensor:
    """Which slots come before the spare row."""
    return tf.range(tf.shape(rows.values)[0]) < tf.cast(rows.row_splits[-2], tf.int32)


def where_real(real: tf.Tensor, x: tf.Tensor, other: Any = None) -> tf.Tensor:
    """`x` in the slots that are `real`, and `other`, or zeros, in the rest."""
    other = tf.zeros([], x.dtype) if other is None else tf.cast(other, x.dtype)
    return with_shape(tf.where(aligned(real, x.shape.rank), x, other), x.shape)


def with_stand_ins(x: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """Put a copy of the first real step in each spare slot, for a layer or a loss to work on.

    A layer or a loss may give NaN for a step of zeros, which would spoil its weights' gradients.
    """
    first = where_real(real[:1], tf.stop_gradient(x[:1]), x.dtype.is_floating)
    return where_real(real, x, first)


def cut_to_real(x: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """The real steps alone, in a shape that XLA bounds while it compiles and sets as it runs.

    XLA still stores every slot, and a few of its ops, such as `tf.roll`, read past the real ones.
    Those slots hold NaN, so that such a read gives NaN and not a plausible number.
    """
    # Put a spare slot first. Any index that XLA adds is 0 or points at a spare slot, so it then
    # reads NaN.
    x, real = (tf.pad(y, [[1, 0]] + [[0, 0]] * (y.shape.rank - 1)) for y in (x, real))
    return tf.gather(
        where_real(real, x, math.nan if x.dtype.is_floating else 0), tf.where(real)[:, 0]
    )
