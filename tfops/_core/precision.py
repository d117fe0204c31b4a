"""How much rounding the values will meet."""

import tensorflow as tf

from tfops._core import mode


def accumulator(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed: half precision overflows and stalls."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, accumulator(x.dtype))


def exact_float32() -> bool:
    """Whether float32 products are sure to keep all their bits. A GPU's TensorFloat-32 doesn't."""
    now = mode.current()
    return not (now.gpu or now.exported)
