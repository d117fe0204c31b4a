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
    rows = tf.size(splits) - 1
    if not mode.current().portable:
        return tf.math.unsorted_segment_max(x, row, rows)
    filled = tf.pad(x, [[0, rows + 1], [0, 0]])
    return tf.math.unsorted_segment_max(filled, _with_fillers(splits, row), rows + 1)[:-1]


@on_host
def _with_fillers(splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """The rows of the steps, then of a filler for each row. Unneeded ones go to one row more."""
    empty, rows = tf.equal(lengths_of(splits), 0), tf.size(splits) - 1
    return tf.concat([row, tf.where(empty, tf.range(rows), rows), [rows]], 0)
