"""Pooling each row of a ragged batch."""

import math

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import corrected, is_finite, of_row, on_host, scatter_sum, take, widened
from tfops._core.kernel import kernel
from tfops._core.op import Op, Saving, shared
from tfops._core.room import ragged_op
from tfops._core.rows import as_matrix, lengths_of, over_rows, row_of, slots_of, with_innermost
from tfops._core.segments import row_maxima, row_sums
from tfops._core.sums import over_counts

POOL_TYPES = ("sum", "average", "mean", "sqrt", "max", "first", "last")


@ragged_op
def sequence_pool(
    x: tf.RaggedTensor, pool_type: str, *, pad_value: float = 0.0
) -> tf.Tensor | tf.RaggedTensor:
    """Reduce each innermost row of a ragged batch to one step.

    Args:
        x: `[rows, (steps), features...]`, or nested rows: `[rows, (sentences), (steps), ...]`.
        pool_type: `"sum"`, `"average"` or `"mean"`, `"sqrt"` (the sum over the root of the length),
            `"max"`, `"first"` or `"last"`. Steps that tie for the maximum share its gradient.
        pad_value: The result for an empty row.

    Returns:
        `x` without its innermost ragged axis.

    >>> x = tf.ragged.constant([[[1.0], [3.0]], [], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_pool(x, "average").numpy().tolist()
    [[2.0], [0.0], [5.0]]
    """
    x = checks.ragged_batch("x", x)
    checks.choice("pool_type", pool_type, POOL_TYPES)
    pooled = pool(x, pool_type=pool_type, pad_value=repr(checks.number("pad_value", pad_value)))
    return with_innermost(x, pooled, None)


def pool_rows(x: tf.Tensor, splits: tf.Tensor, *, pool_type: str, pad_value: str) -> tf.Tensor:
    """`pad_value` is text, since a NaN would never equal the one that a graph was traced for."""
    pool_type = "average" if pool_type == "mean" else pool_type
    options = {"pool_type": pool_type, "pad_value": float(pad_value)}
    pooled = Op(_forward, _backward)(as_matrix(x), layout=(splits,), **options)
    return tf.reshape(pooled, [tf.size(splits) - 1, *x.shape[1:]])


pool = over_rows(pool_rows)


@shared
def _forward(x: tf.Tensor, splits: tf.Tensor, *, pool_type: str, pad_value: float) -> Saving:
    saved = []
    if pool_type in ("first", "last"):
        pooled = take(x, _ends(splits, pool_type))
    elif pool_type == "max":
        row = row_of(splits, tf.shape(x)[0])
        pooled = tf.cast(_peaks(widened(x), splits, row), x.dtype)
        saved = [row, tf.stop_gradient(pooled)]
    else:
        pooled = tf.cast(_divided(row_sums(widened(x), splits), splits, pool_type), x.dtype)
    # Not a `where`: ONNX makes that a product, which keeps the NaN of an empty row's maximum.
    return Saving(take(pooled, _own_or_last(splits), pad_value), saved)


def _peaks(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    peaks = row_maxima(x, splits, row)

    def corrections() -> tf.Tensor:
        """The segment maximum may skip NaN, and never goes below the lowest finite number."""
        above = tf.where(tf.equal(x, x), tf.cast(x > -math.inf, x.dtype), tf.stop_gradient(x))
        # `vectorized_map` runs an untaken branch on no data, and needs the reshape for its shape.
        counts = tf.reshape(scatter_sum(above, row, tf.size(splits) - 1), tf.shape(peaks))
        # This is NaN for a row with a NaN, inf for a row of only -inf, and otherwise 0.
        return -tf.math.log(tf.sign(counts))

    return corrected(peaks, is_finite(x), corrections)


@on_host
def _ends(splits: tf.Tensor, pool_type: str) -> tf.Tensor:
    return splits[:-1] if pool_type == "first" else tf.maximum(splits[1:] - 1, 0)


@on_host
def _own_or_last(splits: tf.Tensor) -> tf.Tensor:
    rows = tf.size(splits) - 1
    return tf.where(lengths_of(splits) > 0, tf.range(rows), rows)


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
        return take(g, _row_if_picked(splits, tf.shape(x)[0], pool_type))
    if pool_type != "max":
        g = tf.cast(_divided(widened(g), splits, pool_type), x.dtype)
        return of_row(g, row_of(splits, tf.shape(x)[0]))
    row, peaks = saved[0], widened(saved[1])
    [hits] = _hits.map([widened(x), of_row(peaks, row)])
    ties = tf.maximum(row_sums(hits, splits), 1)
    shares = widened(g) / tf.where(tf.equal(peaks, peaks), ties, peaks)  # NaN spreads to its row
    return tf.cast(hits * of_row(shares, row), x.dtype)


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
