"""How much rounding the values will meet."""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

_EXPORTING = contextvars.ContextVar("tfops_exporting", default=False)


def accumulator(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed: half precision overflows and stalls."""
    return tf.float64 if dtype == tf.float64 else tf.float32


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Trace a graph that may run anywhere later, quantised too."""
    token = _EXPORTING.set(True)
    try:
        yield
    finally:
        _EXPORTING.reset(token)


def exact_float32() -> bool:
    """Whether float32 products are sure to keep all their bits. A GPU's TensorFloat-32 doesn't."""
    return not _EXPORTING.get() and not tf.config.get_visible_devices("GPU")
