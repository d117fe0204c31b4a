"""Softmax over the steps of each row."""

import tensorflow as tf

from tfops._core.indexing import gather, on_host
from tfops._core.kernel import Gather, Source, kernel
from tfops._core.maxima import row_maxima
from tfops._core.op import Op, Saving
from tfops._core.precision import widened
from tfops._core.quotients import reciprocal
from tfops._core.rows import as_matrix, lengths_of, over_rows, row_of, with_features
from tfops._core.sums import row_sums
from tfops._core.tracing import shared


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
    return y * (g - tf.gather(row_sums(g * y, splits), row))


def _shares(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    [powers] = _powers.map([x, Gather(Source.of(peaks), row)])
    # Add 1 to the sum of an empty row, to keep its reciprocal finite.
    empty = tf.cast(on_host(lambda: tf.equal(lengths_of(splits), 0)[:, None])(), x.dtype)
    sums = tf.add_n([row_sums(powers, splits), tf.tile(empty, [1, x.shape[1]])])
    return powers * gather(reciprocal(sums), row)


@kernel()
def _powers(x: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    return tf.exp(x - peaks)
