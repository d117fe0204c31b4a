"""Giving each step something of its row: the row's vector, or its own place in the row."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import gather, on_host
from tfops._core.op import Op
from tfops._core.precision import widened
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    outer_rows,
    over_rows,
    row_of,
    slots_of,
)
from tfops._core.sums import row_sums
from tfops._core.tracing import one_call


def expand(x: Any, y: Any, names: tuple[str, str]) -> tf.RaggedTensor:
    """Repeat each entry of `x` along its row of `y`. Errors call the two by their `names`."""
    if checks.ragged(names[1], y).ragged_rank > 1:
        like = f"the outer rows of `{names[1]}`"
        x = checks.same_steps(names[0], x, outer_rows(y), like).flat_values
    x = checks.dense(names[0], x)
    if not x.shape.rank:
        raise ValueError(
            f"`{names[0]}` must have shape [rows, features...]. Received: shape {x.shape}"
        )
    return y.with_flat_values(_expand(x, y.flat_values, innermost_splits(y), names=names))


@one_call(1, 1, 1)
def _expand(x: tf.Tensor, y: tf.Tensor, splits: tf.Tensor, *, names: tuple[str, str]) -> tf.Tensor:
    total = tf.shape(y)[0]
    splits = checked_splits(names[1], total, splits)
    message = (
        f"`{names[0]}` must have one entry for each row of `{names[1]}`. "
        "Received: {} for {} rows"
    )
    splits = checks.same_sizes(splits, tf.shape(x)[0], tf.size(splits) - 1, message)
    return to_steps(x, splits, row_of(splits, total))


def to_steps(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Give each step the entry of `x` for its `row`."""
    if not x.dtype.is_floating:
        return on_host(tf.gather)(x, row)
    return Op(lambda x, row, _: gather(x, row), _backward)(x, layout=(row, splits))


def _backward(g: tf.Tensor, x: tf.Tensor, row: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return tf.cast(row_sums(widened(g), splits), x.dtype)


@over_rows
def positions(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return slots_of(splits, tf.shape(x)[0]).step
