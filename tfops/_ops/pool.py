"""Pooling each row of a ragged batch."""

import math

import tensorflow as tf

from tfops._core.indexing import gather, on_host, scatter_sum, unless_finite
from tfops._core.kernel import Gather, Source, forward_mode, kernel
from tfops._core.maxima import row_maxima
from tfops._core.op import Op, Saving
from tfops._core.precision import widened
from tfops._core.quotients import over_counts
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
    saved = []
    if pool_type in ("first", "last"):
        pooled = Source.of(x).take(_ends(splits, pool_type))
    elif pool_type == "max":
        row = row_of(splits, tf.shape(x)[0])
        pooled = tf.cast(_peaks(widened(x), splits, row), x.dtype)
        saved = [row, tf.stop_gradient(pooled)]
    else:
        pooled = tf.cast(_divided(row_sums(widened(x), splits), splits, pool_type), x.dtype)
    # Not a `where`: ONNX makes that a product, which keeps the NaN of an empty row's maximum.
    empty = tf.fill([1, x.shape[1]], tf.constant(pad_value, x.dtype))
    return Saving(gather(tf.concat([pooled, empty], 0), _own_or_last(splits)), saved)


def _peaks(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    rows = tf.size(splits) - 1
    if forward_mode():  # nested accumulators fail on a segment maximum, so average the winners
        won = tf.equal(x, tf.gather(row_maxima(tf.stop_gradient(x), splits, row), row))
        ties = gather(scatter_sum(tf.cast(won, x.dtype), row, rows), row)
        peaks = scatter_sum(tf.where(won, x, 0) / tf.maximum(ties, 1), row, rows)
    else:
        peaks = row_maxima(x, splits, row)

    def corrections() -> tf.Tensor:
        """The segment maximum may skip NaN, and never goes below the lowest finite number."""
        above = tf.where(tf.equal(x, x), tf.cast(x > -math.inf, x.dtype), tf.stop_gradient(x))
        # `vectorized_map` runs an untaken branch on no data, and needs the reshape for its shape.
        counts = tf.reshape(scatter_sum(above, row, rows), tf.shape(peaks))
        # This is NaN for a row with a NaN, inf for a row of only -inf, and otherwise 0.
        return -tf.math.log(tf.sign(counts))

    # Not a branch that gives zeros, which OpenVINO 2026.5 leaves unset for some shapes.
    return unless_finite(x, lambda: peaks - tf.stop_gradient(corrections()), lambda: peaks)


@shared
def _backward(
    g: tf.Tensor,
    x: tf.Tensor,
    splits: tf.Tensor,
    *saved: tf.Tensor,
    pool_type: str,
    pad_value: float,
) -> tf.Tensor:
    if pool_type in ("first", "last"):
        return Source.of(g).take(_row_if_picked(splits, tf.shape(x)[0], pool_type))
    if pool_type != "max":
        g = tf.cast(_divided(widened(g), splits, pool_type), x.dtype)
        return tf.gather(g, row_of(splits, tf.shape(x)[0]))
    row, peaks = saved[0], widened(saved[1])
    [hits] = _hits.map([widened(x), Gather(Source.of(peaks), row)])
    ties = tf.maximum(row_sums(hits, splits, rounds=1), 1)
    shares = widened(g) / tf.where(tf.equal(peaks, peaks), ties, peaks)  # NaN spreads to its row
    return tf.cast(hits * tf.gather(shares, row), x.dtype)


@kernel()
def _hits(x: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.equal(x, peaks), x.dtype)


@on_host
def _row_if_picked(splits: tf.Tensor, total: tf.Tensor, pool_type: str) -> tf.Tensor:
    slots = slots_of(splits, total)
    picked = tf.equal(slots.step, 0 if pool_type == "first" else slots.length - 1)
    return tf.where(picked, slots.row, tf.size(splits) - 1)


def _divided(x: tf.Tensor, splits: tf.Tensor, pool_type: str) -> tf.Tensor:
    if pool_type == "sum":
        return x
    return over_counts(x, on_host(lengths_of)(splits), root=pool_type == "sqrt")
