"""Whether kernels are compiled."""

import contextlib
import contextvars
from collections.abc import Iterator

_XLA = contextvars.ContextVar("tfops_xla", default=True)


def without_xla() -> contextlib.AbstractContextManager[None]:
    """Run and trace the kernels as plain TensorFlow, for ONNX and for debugging.

    It affects the calling thread only. A `tf.function` keeps the choice it was traced under, so
    trace a new one inside the context. Shapes and results are those of the compiled kernels.

    >>> with tfops.without_xla():
    ...     tfops.raw.shuffle_channel([[0.0, 1.0, 2.0, 3.0]], 2).numpy()
    array([[0., 2., 1., 3.]], dtype=float32)
    """
    return using_xla(False)


@contextlib.contextmanager
def using_xla(enabled: bool) -> Iterator[None]:
    token = _XLA.set(enabled)
    try:
        yield
    finally:
        _XLA.reset(token)


def xla_enabled() -> bool:
    return _XLA.get()
