"""Working on half precision in float32."""

import tensorflow as tf


def accumulator(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed: half precision overflows and stalls."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, accumulator(x.dtype))
