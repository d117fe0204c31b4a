"""Kernels: the functions of tensors that XLA compiles."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core.xla import xla_enabled

P = ParamSpec("P")
R = TypeVar("R")

KERNELS: list[str] = []  # the name of each, as it appears in a graph


def no_autograph(function: Callable[P, R]) -> Callable[P, R]:
    """Keep AutoGraph out of a public op: it has nothing to convert, and would slow tracing."""
    return tf.autograph.experimental.do_not_convert(function)


def kernel(body: Callable[P, R]) -> Callable[P, R]:
    """Compile `body`, whose positional arguments are tensors and whose keywords are constants.

    The first axis of each tensor is left unknown, so that one trace serves every length. XLA still
    compiles once for each shape that it meets, which is why `Op` rounds lengths up.
    """
    name = f"tfops_{body.__name__.lstrip('_')}"
    KERNELS.append(name)

    @functools.cache
    def compiled(signature: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]) -> Any:
        # Not a closure: TensorFlow would count all kernels' traces as one function's, and warn.
        bound: Any = functools.partial(body, **dict(constants))
        bound.__name__ = name
        return tf.function(bound, input_signature=signature, jit_compile=True, autograph=False)

    def any_length(x: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *x.shape[1:]] if x.shape.rank else [], x.dtype)

    @functools.wraps(body)
    def run(*tensors: P.args, **constants: P.kwargs) -> R:
        if not xla_enabled():
            return body(*tensors, **constants)
        signature = tf.nest.map_structure(any_length, tensors)
        return compiled(signature, tuple(constants.items()))(*tensors)

    return run
