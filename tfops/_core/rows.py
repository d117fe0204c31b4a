"""Describing ragged rows slot by slot, so that no kernel's shapes depend on the row count."""

from typing import NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.ladder import size_for, sizes_for


class Slots(NamedTuple):
    """Where each slot of the padded flat values lies. The spare slots form one last, empty row."""

    row: tf.Tensor
    step: tf.Tensor  # the place within the row
    begin: tf.Tensor  # the row's first slot
    length: tf.Tensor  # the row's length

    @property
    def size(self) -> tf.Tensor:
        return tf.size(self.row)


def checked_splits(name: str, x: tf.RaggedTensor) -> tf.Tensor:
    """The innermost row splits of `x`, as int32."""
    total = tf.shape(x.flat_values)[0]
    return tf.cast(checks.row_splits(name, x.nested_row_splits[-1], total), tf.int32)


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.pad(lengths, [[1, 0]]))


def slots_of(values: tf.Tensor, splits: tf.Tensor) -> Slots:
    """Slots for the flat `values`, with at least one to spare."""
    return _slots(splits, size_for(tf.shape(values)[0]))


def grouped_slots(
    values: tf.Tensor, splits: tf.Tensor, groups: tf.Tensor, width: int
) -> tuple[Slots, Slots]:
    """Slots for the flat `values`, and for each row's `groups` of up to `width` of them."""
    size, group_size = sizes_for(tf.shape(values)[0], tf.reduce_sum(groups), width)
    return _slots(splits, size), _slots(splits_of(groups), group_size)


def _slots(splits: tf.Tensor, size: tf.Tensor) -> Slots:
    """Describe `size` slots, which must be more than the rows hold."""
    ends = splits[1:]
    # Unlike `searchsorted` and `repeat`, this converts to LiteRT and ONNX.
    row = tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, size))
    begin = tf.gather(splits, row)
    return Slots(row, tf.range(size) - begin, begin, spread(lengths_of(splits), row))


def spread(per_row: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Give each slot its row's entry. The spare slots get zeros."""
    return tf.gather(tf.pad(per_row, [[0, 1]] + [[0, 0]] * (per_row.shape.rank - 1)), row)


def with_innermost(
    x: tf.RaggedTensor, values: tf.Tensor, splits: tf.Tensor | None
) -> tf.RaggedTensor | tf.Tensor:
    """Replace the innermost rows of `x`. With no `splits`, each becomes one of the `values`."""
    if x.ragged_rank > 1:
        return x.with_values(with_innermost(x.values, values, splits))
    if splits is None:
        values.set_shape([x.shape[0], *values.shape[1:]])
        return values
    splits = tf.cast(splits, x.row_splits.dtype)
    splits.set_shape(x.row_splits.shape)
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
