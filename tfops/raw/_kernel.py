"""Compiling kernels with XLA, and joining a forward and a backward kernel into one op."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

P = ParamSpec("P")
R = TypeVar("R")

_XLA = contextvars.ContextVar("tfops_xla", default=True)


@contextlib.contextmanager
def without_xla() -> Iterator[None]:
    """Run and trace the kernels as plain TensorFlow, for ONNX and for debugging.

    It affects the calling thread only. A `tf.function` keeps the choice it was traced under, so
    trace a new one inside the context. Shapes and results are those of the compiled kernels.

    >>> with tfops.without_xla():
    ...     tfops.raw.shuffle_channel([[0.0, 1.0, 2.0, 3.0]], 2).numpy()
    array([[0., 2., 1., 3.]], dtype=float32)
    """
    token = _XLA.set(False)
    try:
        yield
    finally:
        _XLA.reset(token)


def xla_enabled() -> bool:
    return _XLA.get()


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Keep AutoGraph out of a public op: it has nothing to convert, and would slow tracing."""
    return tf.autograph.experimental.do_not_convert(function)


def kernel(body: Callable[P, R]) -> Callable[P, R]:
    """Compile `body`, whose positional arguments are tensors and whose keywords are constants.

    The first axis of each tensor is left unknown, so that one trace serves every length. XLA still
    compiles once for each shape that it meets: callers round lengths up with `_ladder`.
    """

    @functools.cache
    def compiled(signature: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]) -> Any:
        # Not a closure: TensorFlow would count all kernels' traces as one function's, and warn.
        bound: Any = functools.partial(body, **dict(constants))
        bound.__name__ = f"tfops_{body.__name__.lstrip('_')}"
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


def with_gradient(
    forward: Callable[..., tuple[Any, Any]], backward: Callable[..., Any], *inputs: tf.Tensor
) -> Any:
    """Run `forward` with `backward` as its gradient.

    `forward(*inputs)` returns `(outputs, saved)`. `backward(*output_gradients, *inputs, *saved)`
    returns a gradient for each input. Higher derivatives differentiate `backward`, holding `saved`
    constant. A tape outside `tf.vectorized_map` ignores custom gradients, so `forward` must also be
    right under plain autodiff.
    """
    xla = xla_enabled()

    @tf.custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        outputs, saved = forward(*map(_off_tape, inputs))
        shapes = [output.shape for output in tf.nest.flatten(outputs)]

        def gradient(*upstream: Any) -> list[tf.Tensor]:
            with contextlib.nullcontext() if xla else without_xla():
                gradients = tf.nest.flatten(
                    backward(*map(_dense, upstream, shapes), *inputs, *saved)
                )
            return [_dense(g, x.shape) for g, x in zip(gradients, inputs, strict=True)]

        return outputs, gradient

    return differentiable(*inputs)


def accumulator(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed: half precision overflows and stalls."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def _off_tape(x: tf.Tensor) -> tf.Tensor:
    """Hide `x` from the active tapes.

    Tapes keep recording inside `custom_gradient`. A kernel that they see is rebuilt to return its
    intermediate values, which undoes XLA's fusion and keeps the windows alive. In a graph,
    `stop_gradient` would also cut plain autodiff, whereas `create_op` only bypasses the tapes.
    """
    if tf.executing_eagerly():
        return tf.stop_gradient(x)
    return tf.compat.v1.get_default_graph().create_op("Identity", [x], [x.dtype]).outputs[0]


def _dense(gradient: tf.Tensor | tf.IndexedSlices, shape: tf.TensorShape) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # `convert_to_tensor` does this too, with a warning
        rows = gradient.dense_shape[0]
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    gradient.set_shape(shape)
    return gradient
