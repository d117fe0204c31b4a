"""Linear combinations of a few arrays, as one matrix product."""

import numpy as np
import tensorflow as tf


def mix(matrix: np.ndarray, x: tf.Tensor) -> tf.Tensor:
    """Multiply the first of the three axes of `x` by the small constant `matrix`."""
    mixed = tf.constant(matrix, x.dtype) @ tf.reshape(x, [matrix.shape[1], -1])
    middle = tf.shape(x)[1] if x.shape[1] is None else x.shape[1]
    return tf.reshape(mixed, [len(matrix), middle, x.shape[2]])
