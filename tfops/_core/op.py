"""Joining a forward and a backward pass into one differentiable op, and fitting its shapes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core.ladder import pad_to, round_up, trim_to
from tfops._core.xla import using_xla, xla_enabled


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
    custom gradients, so `forward` must also be right under plain autodiff.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    def __call__(self, *inputs: tf.Tensor, layout: tuple[Any, ...] = (), **options: Any) -> Any:
        xla = xla_enabled()

        @tf.custom_gradient
        def differentiable(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            result = self.forward(*map(_off_tape, inputs), *layout, **options)
            outputs, saved = result if isinstance(result, Saving) else (result, ())
            shapes = [output.shape for output in tf.nest.flatten(outputs)]

            def gradient(*upstream: Any) -> list[tf.Tensor]:
                with using_xla(xla):
                    arguments = (*map(_dense, upstream, shapes), *inputs, *layout, *saved)
                    gradients = tf.nest.flatten(self.backward(*arguments, **options))
                return [_dense(g, x.shape) for g, x in zip(gradients, inputs, strict=True)]

            return outputs, gradient

        return differentiable(*inputs)

    def on_slots(
        self, values: tf.Tensor, *others: tf.Tensor, size: Any, keep: Any = None, **keywords: Any
    ) -> tf.Tensor:
        """Call the op on `values` lengthened with zeros to `size`, and `keep` so many results."""
        result = self(pad_to(values, size), *others, **keywords)
        return result if keep is None else trim_to(result, keep)

    def on_last_axis(self, x: tf.Tensor, **options: Any) -> tf.Tensor:
        """Call an op that treats each vector on the last axis alone, and keeps its shape."""
        in_graph = not tf.executing_eagerly()
        if not xla_enabled() or (in_graph and x.shape.is_fully_defined()):
            return self(x, **options)
        # Padding costs a copy unless the length is on the ladder, as the usual batch sizes are.
        fixed = in_graph and x.shape[1:].is_fully_defined()
        flat = x if fixed else tf.reshape(x, [-1, x.shape[-1]])
        length = tf.shape(flat)[0]
        result = self.on_slots(flat, size=round_up(length, smallest=1), keep=length, **options)
        result = tf.reshape(result, tf.shape(x))
        result.set_shape(x.shape)
        return result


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
