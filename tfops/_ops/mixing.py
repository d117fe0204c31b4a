"""Linear combinations of a few arrays, as one matrix product."""

from typing import Any

import tensorflow as tf

from tfops._core.indexing import sizes


def mix(matrix: Any, x: tf.Tensor, transpose: bool = False) -> tf.Tensor:
    """Multiply the first of the three axes of `x` by the small `matrix`, or by its transpose."""
    matrix, (count, *others) = tf.cast(matrix, x.dtype), sizes(x)
    mixed = tf.matmul(matrix, tf.reshape(x, [count, -1]), transpose_a=transpose)
    return tf.reshape(mixed, [sizes(matrix)[transpose], *others])
