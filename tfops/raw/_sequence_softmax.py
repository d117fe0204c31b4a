"""Softmax over each row of a ragged batch."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import of_row, on_host, widened
from tfops._core.kernel import kernel
from tfops._core.op import Op, Saving, shared
from tfops._core.room import ragged_op
from tfops._core.rows import as_matrix, lengths_of, over_rows, row_of, with_features
from tfops._core.segments import row_maxima, row_sums
from tfops._core.sums import reciprocal


@ragged_op
def sequence_softmax(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """For each feature, `exp(x) / sum(exp(x))` over the steps of each innermost row.

    Args:
        x: `[rows, (steps), features...]`, `[rows, (steps)]`, or nested rows.

    Returns:
        The shape of `x`.

    >>> tfops.raw.sequence_softmax(tf.ragged.constant([[3.0, 3.0], [], [7.0]])).to_list()
    [[0.5, 0.5], [], [1.0]]
    """
    single = checks.ragged("x", x).flat_values.shape.rank == 1
    x = checks.floats("x", x) if single else checks.ragged_batch("x", x)
    return x.with_flat_values(softmax(x))


@over_rows
def softmax(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    y = Op(_forward, _backward)(widened(as_matrix(x)), layout=(splits,))
    return with_features(tf.cast(y, x.dtype), x)


@shared
def _forward(x: tf.Tensor, splits: tf.Tensor) -> Saving:
    row = row_of(splits, tf.shape(x)[0])
    peaks = row_maxima(tf.stop_gradient(x), splits, row)
    return Saving(_shares(x, splits, row, peaks), [row, peaks])


@shared
def _backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor, peaks: tf.Tensor
) -> tf.Tensor:
    # Computed again, and not saved, so that second derivatives can go through it.
    y = _shares(x, splits, row, peaks)
    return y * (g - of_row(row_sums(g * y, splits), row))


def _shares(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    [powers] = _powers.map([x, of_row(peaks, row)])
    # Add 1 to the sum of an empty row, to keep its reciprocal finite.
    empty = tf.cast(on_host(lambda: tf.equal(lengths_of(splits), 0)[:, None])(), x.dtype)
    sums = tf.add_n([row_sums(powers, splits), tf.tile(empty, [1, x.shape[1]])])
    return powers * of_row(reciprocal(sums), row)


@kernel()
def _powers(x: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    return tf.exp(x - peaks)
