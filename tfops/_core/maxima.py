"""The largest value of each row."""

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import on_host
from tfops._core.rows import lengths_of


def row_maxima(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """For the matrix `x`, in which `row` gives each step's row. It may skip NaN.

    An empty row gets any value. TensorFlow's is the lowest number, which would ruin the range of a
    tensor that is quantised, so a graph that may be converted gives such a row a step of zeros.
    """
    rows, now = tf.size(splits) - 1, mode.current()

    def as_they_are() -> tf.Tensor:
        return tf.math.unsorted_segment_max(x, row, rows)

    def filled() -> tf.Tensor:
        steps = tf.pad(x, [[0, rows + 1], [0, 0]])
        return tf.math.unsorted_segment_max(steps, _with_fillers(splits, row), rows + 1)[:-1]

    if not now.portable:
        return as_they_are()
    if now.straight:
        return filled()
    # Adding the fillers copies `x`, so skip it when no row is empty.
    maxima = tf.cond(tf.reduce_all(lengths_of(splits) > 0), as_they_are, filled)
    return tf.reshape(maxima, [rows, x.shape[1]])


@on_host
def _with_fillers(splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """The row of each step, followed by the rows of the filler steps.

    Each empty row gets one filler. The other fillers go to an extra row at the end.
    """
    empty, rows = tf.equal(lengths_of(splits), 0), tf.size(splits) - 1
    return tf.concat([row, tf.where(empty, tf.range(rows), rows), [rows]], 0)
