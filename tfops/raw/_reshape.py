"""A reshape that knows when it keeps the rows of a ragged batch."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.reshape import check_shape, reshape_rows


@no_autograph
def reshape(x: Any, shape: Sequence[int]) -> tf.Tensor | tf.RaggedTensor:
    """Give `x` a new shape without copying it.

    A ragged `x` is read as its flat values, `[total steps, ...]`. If a step keeps its size, the
    result keeps the rows and is ragged; otherwise it is dense. A shape such as `[5, -1]` leaves the
    size of a step open, so in a graph with an unknown total it is dense: write `[0, -1]` for rows.

    Args:
        x: A tensor or a ragged batch, of any dtype.
        shape: The new sizes. One may be -1, which is inferred, and 0 copies that dimension of `x`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.zeros([3, 6]), [1, 2])
    >>> tfops.raw.reshape(x, [-1, 2, 3]).shape
    TensorShape([2, None, 2, 3])
    >>> tfops.raw.reshape(x, [-1, 2]).shape
    TensorShape([9, 2])
    """
    if not isinstance(x, tf.RaggedTensor):
        x = checks.dense("x", x)
    return reshape_rows(x, check_shape("shape", shape))
