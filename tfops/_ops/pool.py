"""Pooling each row of a ragged batch."""

import math

import tensorflow as tf

from tfops._core.indexing import on_host
from tfops._core.kernel import Gather, Source, kernel
from tfops._core.op import Op, Saving
from tfops._core.precision import widened
from tfops._core.rows import as_matrix, lengths_of, over_rows, row_of, slots_of
from tfops._core.sums import row_sums
from tfops._core.tracing import shared

POOL_TYPES = ("sum", "average", "mean", "sqrt", "max", "first", "last")


def pool_rows(x: tf.Tensor, splits: tf.Tensor, *, pool_type: str, pad_value: str) -> tf.Tensor:
    """`pad_value` is text, since a NaN would never equal the one that a graph was traced for."""
    pool_type = "average" if pool_type == "mean" else pool_type
    options = {"pool_type": pool_type, "pad_value": float(pad_value)}
    pooled = Op(_forward, _backward)(as_matrix(x), layout=(splits,), **options)
    return tf.reshape(pooled, [tf.size(splits) - 1, *x.shape[1:]])


pool = over_rows(pool_rows)


@on_host
def _ends(splits: tf.Tensor, pool_type: str) -> tf.Tensor:
    return splits[:-1] if pool_type == "first" else tf.maximum(splits[1:] - 1, 0)


@on_host
def _own_or_last(splits: tf.Tensor) -> tf.Tensor:
    rows = tf.size(splits) - 1
    return tf.where(lengths_of(splits) > 0, tf.range(rows), rows)


@shared
def _forward(x: tf.Tensor, splits: tf.Tensor, *, pool_type: str, pad_value: float) -> Saving:
    pooled, saved = _reduce(x, splits, pool_type)
    # Not a `where`: ONNX makes that a product, which keeps the NaN of an empty row's maximum.
    empty = tf.fill([1, x.shape[1]], tf.constant(pad_value, x.dtype))
    return Saving(tf.gather(tf.concat([pooled, empty], 0), _own_or_last(splits)), saved)


def _reduce(x: tf.Tensor, splits: tf.Tensor, pool_type: str) -> Saving:
    if pool_type in ("first", "last"):
        return Saving(Source.of(x).take(_ends(splits, pool_type)), [])
    wide = widened(x)
    if pool_type != "max":
        sums, lengths = row_sums(wide, splits), on_host(lengths_of)(splits)
        return Saving(tf.cast(_divide.map([sums, lengths], pool_type=pool_type)[0], x.dtype), [])
    row, rows = row_of(splits, tf.shape(x)[0]), tf.size(splits) - 1
    peaks = tf.math.unsorted_segment_max(wide, row, rows)
    # The segment maximum may skip NaN, and never goes below the lowest finite number. The count of
    # steps that reach it shows both: NaN for the one, 0 for a row of -inf.
    [hits] = _hits.map([wide, Gather(Source.of(peaks), row)])
    ties = row_sums(hits, splits, rounds=1)
    peaks = tf.where(ties > 0, peaks, tf.constant(-math.inf, wide.dtype))
    peaks = tf.where(tf.not_equal(ties, ties), tf.constant(math.nan, wide.dtype), peaks)
    return Saving(tf.cast(peaks, x.dtype), [hits, ties])


@shared
def _backward(
    g: tf.Tensor,
    x: tf.Tensor,
    splits: tf.Tensor,
    *saved: tf.Tensor,
    pool_type: str,
    pad_value: float,
) -> tf.Tensor:
    slots, g = slots_of(splits, tf.shape(x)[0]), widened(g)
    if pool_type == "max":
        hits, ties = saved
        g, per_step = g / tf.maximum(ties, 1), [hits]
    else:
        per_step = [slots.step, slots.length]
    [d_x] = _pool_gradient.map([Gather(Source.of(g), slots.row), *per_step], pool_type=pool_type)
    return tf.cast(d_x, x.dtype)


def _divided(x: tf.Tensor, lengths: tf.Tensor, pool_type: str) -> tf.Tensor:
    if pool_type == "sum":
        return x
    lengths = tf.maximum(tf.cast(lengths, x.dtype), 1)[:, None]
    return x / (lengths if pool_type == "average" else tf.sqrt(lengths))


@kernel()
def _divide(sums: tf.Tensor, lengths: tf.Tensor, *, pool_type: str) -> tf.Tensor:
    return _divided(sums, lengths, pool_type)


@kernel()
def _hits(x: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    """1 where a step reaches its row's maximum, NaN where it is NaN, and otherwise 0."""
    return tf.stop_gradient(tf.where(tf.equal(x, x), tf.cast(tf.equal(x, peaks), x.dtype), x))


@kernel()
def _pool_gradient(g: tf.Tensor, *per_step: tf.Tensor, pool_type: str) -> tf.Tensor:
    """`g` holds, for each step, the gradient of its row's result."""
    if pool_type == "max":
        return g * per_step[0]
    step, length = per_step
    if pool_type in ("first", "last"):
        picked = tf.equal(step, 0 if pool_type == "first" else length - 1)
        return tf.where(picked[:, None], g, tf.zeros_like(g))
    return _divided(g, length, pool_type)
