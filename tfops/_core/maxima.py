"""The largest value of each row."""

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import first_of, on_host
from tfops._core.rows import lengths_of


def row_maxima(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """For the matrix `x`, in which `row` gives each step's row. It may skip NaN.

    An empty row gets any value. TensorFlow's is the lowest number, which would ruin the range of a
    tensor that is quantised, so a graph that may be converted gives such a row a step of zeros.
    """
    rows, now = tf.size(splits) - 1, mode.current()

    if not now.portable:
        return tf.math.unsorted_segment_max(x, row, rows)

    def filled(spare: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.pad(x, [[0, rows + 1], [0, 0]]), _with_fillers(splits, row, spare)

    if now.straight:
        return tf.math.unsorted_segment_max(*filled(rows), rows + 1)[:-1]
    # Adding the fillers copies `x`, so skip it when no row is empty. OpenVINO 2026.5 gives wrong
    # numbers on some batches if the maximum is inside a branch, or if its size depends on one.
    empty = tf.equal(lengths_of(splits), 0)
    steps, ids = tf.cond(tf.reduce_any(empty), lambda: filled(first_of(empty)), lambda: (x, row))
    steps, ids = tf.reshape(steps, [tf.size(ids), x.shape[1]]), tf.reshape(ids, [-1])
    return tf.math.unsorted_segment_max(steps, ids, rows)


@on_host
def _with_fillers(splits: tf.Tensor, row: tf.Tensor, spare: tf.Tensor) -> tf.Tensor:
    """The row of each step, followed by the rows of the filler steps.

    Each empty row gets one filler. The others go to the row `spare`, which has no real steps.
    """
    empty, rows = tf.equal(lengths_of(splits), 0), tf.size(splits) - 1
    return tf.concat([row, tf.where(empty, tf.range(rows), spare), [spare]], 0)
