"""Joining a forward and a backward pass into one differentiable op."""

import contextvars
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import mode

# `_probe` writes its answer here, since in a graph a custom gradient takes only tensors.
_ASKED: contextvars.ContextVar[list[bool]] = contextvars.ContextVar("tfops_probe")


class Saving(NamedTuple):
    """What a forward pass returns when the backward pass needs more than the inputs."""

    outputs: Any
    saved: Any


@dataclasses.dataclass(frozen=True)
class Op:
    """A forward pass and its gradient.

        forward(*inputs, *layout, **options) -> outputs, or Saving(outputs, saved)
        backward(*output_gradients, *inputs, *layout, *saved, **options) -> the inputs' gradients

    `layout` holds the tensors that take no gradient, such as indices. Higher derivatives
    differentiate `backward`, holding `saved` constant. A tape outside `tf.vectorized_map` ignores
    custom gradients, and so does a `ForwardAccumulator` in a graph. So `forward` must also be right
    under plain autodiff, and under an accumulator it runs with no custom gradient. Neither function
    may close over a tensor. If one calls another `Op`, a SavedModel loses that op's gradient.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    def __call__(self, *inputs: tf.Tensor, layout: tuple[Any, ...] = (), **options: Any) -> Any:
        now = mode.current()
        results: list[Any] = []
        # An accumulator that follows an input calls the gradient at once, before the call returns.
        call = types.SimpleNamespace(returned=False, followed=now.forward)

        @tf.custom_gradient
        def differentiable(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            with mode.fixed(now):
                result = self.forward(*map(_off_tape, inputs), *layout, **options)
            outputs, saved = result if isinstance(result, Saving) else (result, ())
            results.extend(tf.nest.flatten(outputs))
            shapes, count = [output.shape for output in results], len(inputs)
            recall = _remember((inputs, layout, saved))

            def gradient(*upstream: Any) -> list[Any]:
                if not call.returned:
                    call.followed = True
                    return [None] * count
                inputs, layout, saved = recall()
                upstream = tuple(map(_dense, upstream, shapes))
                # A `ForwardAccumulator` may follow the upstream gradients but not the inputs, as
                # when its tangent enters after the op. That can't happen when the gradient has its
                # own graph, so don't probe there: a SavedModel would keep the probe.
                followed = _in_this_graph(inputs[0]) and followed_forward(upstream)
                with mode.fixed(now._replace(xla=False, forward=True) if followed else now):
                    given = map(_differentiable, (*upstream, *inputs))
                    arguments = (*given, *layout, *saved)
                    gradients = tf.nest.flatten(self.backward(*arguments, **options))
                return [_dense(g, x.shape) for g, x in zip(gradients, inputs, strict=True)]

            return results, gradient

        if not call.followed:
            outputs, call.returned = differentiable(*inputs), True
        if call.followed:
            with mode.in_forward_mode():
                result = self.forward(*inputs, *layout, **options)
            outputs = tf.nest.flatten(result.outputs if isinstance(result, Saving) else result)
        results[:] = [None] * len(results)  # TensorFlow 2.18 keeps this list with the gradient
        return outputs[0] if len(outputs) == 1 else outputs


def followed_forward(tensors: Any) -> bool:
    """Whether a `ForwardAccumulator` follows any of the `tensors`.

    TensorFlow has no public way to ask, but an accumulator calls a custom gradient at once.
    """
    asked: list[bool] = []
    if floats := [x for x in tensors if x.dtype.is_floating]:
        _ASKED.set(asked)
        _probe(*floats)
    return bool(asked)


@tf.custom_gradient
def _probe(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    asked, count = _ASKED.get(), len(tensors)

    def gradient(_: tf.Tensor) -> list[None]:
        asked.append(True)
        return [None] * count

    return tensors[0], gradient


def _in_this_graph(x: tf.Tensor) -> bool:
    return not tf.is_symbolic_tensor(x) or x.graph is tf.compat.v1.get_default_graph()


def _remember(values: Any) -> Callable[[], Any]:
    """A function that returns `values`, without keeping their graph alive.

    In a graph, `custom_gradient` registers the gradient for the life of the process. Through a
    tensor in its closure, it would keep the graph, and so all the weights of a discarded model.
    """
    if tf.executing_eagerly():
        return functools.partial(tuple, values)

    def reference(x: Any) -> Callable[[], Any]:
        if not tf.is_tensor(x):
            return lambda: x
        tensor = x if tf.is_symbolic_tensor(x) else tf.identity(x)
        return functools.partial(_find, weakref.ref(tensor.graph), tensor.name)

    references = tf.nest.map_structure(reference, values)
    return lambda: tf.nest.map_structure(lambda find: find(), references)


def _find(graph: Callable[[], Any], name: str) -> tf.Tensor:
    return graph().get_tensor_by_name(name)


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


def _differentiable(x: tf.Tensor) -> tf.Tensor:
    """A reshape makes the gradient of `x` dense, which forward mode needs of a backward pass."""
    return _dense(tf.reshape(x, tf.shape(x)), x.shape) if x.dtype.is_floating else x
