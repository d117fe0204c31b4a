"""Giving each step something of its row: the row's vector, or its own place in the row."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import gather, on_host
from tfops._core.op import Op
from tfops._core.precision import widened
from tfops._core.rows import checked_splits, innermost_splits, over_rows, row_of, slots_of
from tfops._core.sums import row_sums
from tfops._core.tracing import one_call


def expand(per_row: tf.Tensor, steps: tf.RaggedTensor) -> tf.RaggedTensor:
    return steps.with_flat_values(_expand(per_row, steps.flat_values, innermost_splits(steps)))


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
        return on_host(tf.gather)(x, row)
    return Op(lambda x, row, _: gather(x, row), _backward)(x, layout=(row, splits))


def _backward(g: tf.Tensor, x: tf.Tensor, row: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return tf.cast(row_sums(widened(g), splits), x.dtype)


@over_rows
def positions(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return slots_of(splits, tf.shape(x)[0]).step
