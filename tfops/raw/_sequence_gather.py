"""Picking steps of each row by index."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, take
from tfops._core.op import one_call
from tfops._core.packing import pick
from tfops._core.room import ragged_op
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    lengths_of,
    require_none,
    same_outer_rows,
    slots_of,
    spoiled_if,
)


@ragged_op
def sequence_gather(x: tf.RaggedTensor, indices: tf.RaggedTensor) -> tf.RaggedTensor:
    """Step `j` of each row is step `indices[j]` of the same row of `x`.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        indices: `[rows, (picks)]` integers, nested as `x` is. -1 gives zeros, and any other index
            outside its row is an error.

    Returns:
        `[rows, (picks), ...]`.

    >>> x, indices = tf.ragged.constant([[5, 6], [7]]), tf.ragged.constant([[1, -1, 0], [0]])
    >>> tfops.raw.sequence_gather(x, indices).to_list()
    [[6, 0, 5], [7]]
    """
    values = check_ids("indices", indices)
    own = innermost_splits(same_outer_rows("indices", indices, checks.ragged("x", x)))
    return indices.with_flat_values(gather_rows(x.flat_values, innermost_splits(x), values, own))


def check_ids(name: str, x: Any) -> tf.Tensor:
    """The flat values of ragged rows of integers."""
    if checks.ragged(name, x).flat_values.shape.rank != 1:
        raise ValueError(f"`{name}` must have one integer for each step. Received: shape {x.shape}")
    return checks.ids(name, x.flat_values)


@one_call(1, 1, 1, 1)
def gather_rows(x: tf.Tensor, splits: tf.Tensor, indices: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
    total = tf.shape(x)[0]
    sources, wrong = _sources(checked_splits("x", total, splits), total, indices, own)
    return spoiled_if(wrong, pick(x, sources))


@on_host
def _sources(
    splits: tf.Tensor, total: tf.Tensor, indices: tf.Tensor, own: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The slot that each index reads, and whether it is out of range."""
    slots = slots_of(checked_splits("indices", tf.size(indices), own), tf.size(indices))
    lengths = lengths_of(splits)
    length = take(lengths, slots.row)
    inside = (indices >= 0) & (indices < tf.cast(length, indices.dtype))
    wrong = ~inside & tf.not_equal(indices, -1) & (slots.length > 0)  # filler has no row
    sources = require_none(
        tf.where(inside, tf.gather(splits, slots.row) + tf.cast(indices, tf.int32), total),
        wrong,
        "`indices` must count the steps of their own row from 0, or be -1 for zeros. "
        "Received: row {} has the index {} for its {} steps",
        *(slots.row, indices, length),
    )
    return sources, wrong
