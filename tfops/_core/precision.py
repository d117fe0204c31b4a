"""Working on half precision in float32, and how precise a product is."""

import tensorflow as tf

from tfops._core import mode

TENSOR_FLOAT_32 = 2.0**-10  # the relative spacing of its numbers


def accumulator(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed: half precision overflows and stalls."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, accumulator(x.dtype))


def may_round_products(dtype: tf.DType) -> bool:
    """Whether a GPU may round the inputs of products and convolutions to TensorFloat-32."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    return dtype == tf.float32 and mode.current().gpu and enabled
