"""Pooling each row of a ragged batch."""

import math

import tensorflow as tf

from tfops._core.kernel import kernel
from tfops._core.op import Op, Saving
from tfops._core.precision import accumulator
from tfops._core.rows import Slots, checked_splits, lengths_of, slots_of, spread, with_innermost

POOL_TYPES = ("sum", "average", "sqrt", "max", "first", "last")


def pool(x: tf.RaggedTensor, pool_type: str, pad_value: float) -> tf.Tensor | tf.RaggedTensor:
    splits, features = checked_splits("x", x), x.flat_values.shape[1:]
    values = tf.reshape(x.flat_values, [tf.shape(x.flat_values)[0], features.num_elements()])
    slots, lengths = slots_of(values, splits), lengths_of(splits)
    pooled = Op(_forward, _backward).on_slots(
        values, size=slots.size, layout=(splits, slots), pool_type=pool_type
    )
    pooled = tf.where(lengths[:, None] > 0, pooled, tf.constant(pad_value, x.dtype))
    return with_innermost(x, tf.reshape(pooled, [tf.size(lengths), *features]), None)


def _forward(x: tf.Tensor, splits: tf.Tensor, slots: Slots, *, pool_type: str) -> Saving:
    if pool_type in ("first", "last"):
        picked = splits[:-1] if pool_type == "first" else tf.maximum(splits[1:] - 1, 0)
        return Saving(tf.gather(x, picked), [])
    pooled, *shares = _pool(x, slots, pool_type=pool_type)
    return Saving(tf.gather(pooled, splits[:-1]), shares)


def _backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, slots: Slots, *shares: tf.Tensor, pool_type: str
) -> tf.Tensor:
    return _pool_gradient(spread(g, slots.row), slots, *shares, pool_type=pool_type)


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
