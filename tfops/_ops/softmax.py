"""Softmax over the steps of each row."""

import tensorflow as tf

from tfops._core.indexing import gather
from tfops._core.kernel import Gather, Source, kernel
from tfops._core.op import Op, Saving
from tfops._core.precision import widened
from tfops._core.rows import as_matrix, over_rows, row_of, with_features
from tfops._core.sums import row_sums
from tfops._core.tracing import shared


@over_rows
def softmax(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    y = Op(_forward, _backward)(widened(as_matrix(x)), layout=(splits,))
    return with_features(tf.cast(y, x.dtype), x)


@shared
def _forward(x: tf.Tensor, splits: tf.Tensor) -> Saving:
    row = row_of(splits, tf.shape(x)[0])
    peaks = tf.math.unsorted_segment_max(tf.stop_gradient(x), row, tf.size(splits) - 1)
    return Saving(_shares(x, splits, row, peaks), [row, peaks])


@shared
def _backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor, peaks: tf.Tensor
) -> tf.Tensor:
    y = _shares(x, splits, row, peaks)  # again, since second derivatives go through it
    return y * (g - tf.gather(row_sums(g * y, splits), row))


def _shares(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    [powers] = _powers.map([x, Gather(Source.of(peaks), row)])
    return powers / gather(row_sums(powers, splits), row)


@kernel()
def _powers(x: tf.Tensor, peaks: tf.Tensor) -> tf.Tensor:
    return tf.exp(x - peaks)
