"""Pooling each row of a ragged batch."""

import math

import tensorflow as tf

from tfops.raw import _checks
from tfops.raw._kernel import accumulator, kernel, op, with_gradient
from tfops.raw._ladder import pad_to, size_for
from tfops.raw._rows import Slots, checked_splits, lengths_of, slots_of, spread, with_innermost

POOL_TYPES = ("sum", "average", "sqrt", "max", "first", "last")


@op
def sequence_pool(
    x: tf.RaggedTensor, pool_type: str, *, pad_value: float = 0.0
) -> tf.Tensor | tf.RaggedTensor:
    """Reduce each innermost row of a ragged batch to one step.

    Args:
        x: `[rows, (steps), features...]`, or nested rows: `[rows, (sentences), (steps), ...]`.
        pool_type: `"sum"`, `"average"`, `"sqrt"` (the sum over the root of the length), `"max"`,
            `"first"` or `"last"`. Steps that tie for the maximum share its gradient equally.
        pad_value: The result for an empty row.

    Returns:
        `x` without its innermost ragged axis.

    >>> x = tf.ragged.constant([[[1.0], [3.0]], [], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_pool(x, "average").numpy().tolist()
    [[2.0], [0.0], [5.0]]
    """
    x = _checks.ragged_batch("x", x)
    _checks.choice("pool_type", pool_type, POOL_TYPES)
    pad_value = _checks.number("pad_value", pad_value)
    splits = checked_splits("x", x)
    total, features = tf.shape(x.flat_values)[0], x.flat_values.shape[1:]
    size = size_for(total)
    slots = slots_of(splits, size)

    def forward(values: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if pool_type in ("first", "last"):
            picked = splits[:-1] if pool_type == "first" else tf.maximum(splits[1:] - 1, 0)
            return tf.gather(values, picked), []
        pooled, *saved = _pool(values, slots, pool_type=pool_type)
        return tf.gather(pooled, splits[:-1]), saved

    def backward(g: tf.Tensor, values: tf.Tensor, *saved: tf.Tensor) -> tf.Tensor:
        return _pool_gradient(spread(g, slots.row), slots, *saved, pool_type=pool_type)

    values = tf.reshape(x.flat_values, [total, features.num_elements()])
    pooled = with_gradient(forward, backward, pad_to(values, size))
    lengths = lengths_of(splits)
    pooled = tf.where(lengths[:, None] > 0, pooled, tf.constant(pad_value, x.dtype))
    return with_innermost(x, tf.reshape(pooled, [tf.size(lengths), *features]), None)


def _divisor(slots: Slots, pool_type: str, dtype: tf.DType) -> tf.Tensor:
    length = tf.cast(tf.maximum(slots.length, 1), dtype)[:, None]
    if pool_type == "sum":
        return tf.ones_like(length)
    return length if pool_type == "average" else tf.sqrt(length)


@kernel
def _pool(x: tf.Tensor, slots: Slots, *, pool_type: str) -> list[tf.Tensor]:
    """Leave each row's result in its first slot. For "max", add each step's share of it."""
    wide, size = tf.cast(x, accumulator(x.dtype)), tf.shape(x)[0]
    if pool_type != "max":
        sums = tf.math.unsorted_segment_sum(wide, slots.begin, size)
        return [tf.cast(sums / _divisor(slots, pool_type, wide.dtype), x.dtype)]
    peaks = tf.math.unsorted_segment_max(wide, slots.begin, size)
    # The segment maximum skips NaN under XLA, and never goes below the lowest finite number. The
    # count of steps that reach it shows both: NaN for the one, 0 for a row of -inf.
    hits = tf.cast(tf.equal(wide, tf.gather(peaks, slots.begin)), wide.dtype)
    nan = tf.constant(math.nan, wide.dtype)
    hits = tf.where(tf.not_equal(wide, wide), nan, hits)
    ties = tf.math.unsorted_segment_sum(hits, slots.begin, size)
    peaks = tf.where(ties > 0, peaks, tf.constant(-math.inf, wide.dtype))
    peaks = tf.where(tf.not_equal(ties, ties), nan, peaks)
    shares = hits / tf.maximum(tf.gather(ties, slots.begin), 1)
    return [tf.cast(peaks, x.dtype), shares]


@kernel
def _pool_gradient(g: tf.Tensor, slots: Slots, *shares: tf.Tensor, pool_type: str) -> tf.Tensor:
    """`g` holds, in each slot, the gradient of its row's result."""
    if pool_type in ("first", "last"):
        picked = tf.equal(slots.step, 0 if pool_type == "first" else slots.length - 1)
        return tf.where(picked[:, None], g, tf.zeros_like(g))
    wide = tf.cast(g, accumulator(g.dtype))
    if pool_type == "max":
        return tf.cast(wide * shares[0], g.dtype)
    return tf.cast(wide / _divisor(slots, pool_type, wide.dtype), g.dtype)
