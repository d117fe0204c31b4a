"""Giving each step something of its row: the row's vector, or its own place in the row."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import of_row, on_host, widened
from tfops._core.op import Op, one_call
from tfops._core.room import ragged_op
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    outer_rows,
    over_rows,
    row_of,
    slots_of,
)
from tfops._core.segments import row_sums


@ragged_op
def sequence_expand(x: Any, y: tf.RaggedTensor) -> tf.RaggedTensor:
    """Repeat each entry of `x` at every step of its row of `y`.

    Args:
        x: `[rows, features...]`, of any dtype. For nested `y`, it is ragged as a pool of `y` is.
        y: `[rows, (steps), ...]`, or nested rows. Its values aren't read.

    Returns:
        `[rows, (steps), features...]`.

    >>> tfops.raw.sequence_expand([1.0, 2.0, 3.0], tf.ragged.constant([[7, 7], [], [7]])).to_list()
    [[1.0, 1.0], [], [3.0]]
    """
    if checks.ragged("y", y).ragged_rank > 1:
        x = checks.same_steps("x", x, outer_rows(y), "the outer rows of `y`").flat_values
    x = checks.dense("x", x)
    if not x.shape.rank:
        raise ValueError(f"`x` must have shape [rows, features...]. Received: shape {x.shape}")
    return y.with_flat_values(_expand(x, y.flat_values, innermost_splits(y)))


@one_call(1, 1, 1)
def _expand(x: tf.Tensor, steps: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    total = tf.shape(steps)[0]
    splits = checked_splits("y", total, splits)
    message = "`x` must have one entry for each row of the steps. Received: {} for {} rows"
    splits = checks.same_sizes(splits, tf.shape(x)[0], tf.size(splits) - 1, message)
    return to_steps(x, splits, row_of(splits, total))


def to_steps(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Give each step the entry of `x` for its `row`."""
    if not x.dtype.is_floating:
        return on_host(of_row)(x, row)
    return Op(lambda x, row, _: of_row(x, row), _backward)(x, layout=(row, splits))


def _backward(g: tf.Tensor, x: tf.Tensor, row: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return tf.cast(row_sums(widened(g), splits), x.dtype)


@ragged_op
def sequence_positions(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """Each step's place in its innermost row, from 0.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype. Its values aren't read.

    Returns:
        `[rows, (steps)]`, int32.

    >>> tfops.raw.sequence_positions(tf.ragged.constant([["a", "b"], [], ["c"]])).to_list()
    [[0, 1], [], [0]]
    """
    return checks.ragged("x", x).with_flat_values(positions(x))


@over_rows
def positions(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return slots_of(splits, tf.shape(x)[0]).step
