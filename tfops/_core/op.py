"""Joining a forward and a backward pass into one op, and tracing functions only once."""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core import mode
from tfops._core.private import accumulators_following, off_tape

P = ParamSpec("P")
R = TypeVar("R")
BACKWARD = "tfops_backward"  # the name scope by which `tfops.jit` knows a backward pass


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
    for_accumulator: Callable[..., Any] | None = None  # if autodiff of `forward` isn't `backward`

    def __call__(self, *inputs: tf.Tensor, layout: tuple[Any, ...] = (), **options: Any) -> Any:
        now = mode.current()
        # An accumulator that follows an input calls the gradient at once, before the call returns.
        call = types.SimpleNamespace(returned=False, accumulators=0)

        @tf.custom_gradient
        def differentiable(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            with mode.fixed(now):
                result = self.forward(*map(off_tape, inputs), *layout, **options)
            outputs, saved = result if isinstance(result, Saving) else (result, ())
            results = tf.nest.flatten(outputs)
            shapes, count = [output.shape for output in results], len(inputs)
            recall = _remember((inputs, layout, saved))

            def gradient(*upstream: Any) -> list[Any]:
                if not call.returned:
                    call.accumulators += 1
                    return [None] * count
                inputs, layout, saved = recall()
                upstream = tuple(map(_dense, upstream, shapes))
                # A `ForwardAccumulator` may follow the upstream gradients but not the inputs, as
                # when its tangent enters after the op. That can't happen when the gradient has its
                # own graph, so don't probe there: a SavedModel would keep the probe.
                followed = _in_this_graph(inputs[0]) and followed_forward(upstream)
                scope = tf.name_scope(BACKWARD) if now.jit else contextlib.nullcontext()
                with mode.fixed(now._replace(xla=False, forward=True) if followed else now), scope:
                    given = map(_differentiable, (*upstream, *inputs))
                    arguments = (*given, *layout, *saved)
                    gradients = tf.nest.flatten(self.backward(*arguments, **options))
                return [_dense(g, x.shape) for g, x in zip(gradients, inputs, strict=True)]

            return results, gradient

        if not now.forward:
            outputs, call.returned = differentiable(*inputs), True
        if now.forward or _one_at_most(call.accumulators):
            with mode.in_forward_mode():
                result = (self.for_accumulator or self.forward)(*inputs, *layout, **options)
            outputs = tf.nest.flatten(result.outputs if isinstance(result, Saving) else result)
        return outputs[0] if len(outputs) == 1 else outputs


def followed_forward(tensors: Any) -> bool:
    """Whether a `ForwardAccumulator` follows any of the `tensors`."""
    return _one_at_most(accumulators_following(tensors))


def _one_at_most(accumulators: int) -> bool:
    if accumulators > 1:
        raise NotImplementedError(
            "tfops's ops take one `ForwardAccumulator` at a time, since TensorFlow can give wrong "
            "derivatives for more. Put one accumulator around a `GradientTape`, or nest two tapes. "
            f"Received: {accumulators} nested accumulators"
        )
    return accumulators == 1


def _in_this_graph(x: tf.Tensor) -> bool:
    return not tf.is_symbolic_tensor(x) or x.graph is tf.compat.v1.get_default_graph()


def notes_on(x: tf.Tensor) -> dict[Any, Any]:
    """A place to keep what this graph has worked out from `x`. XLA finds repeats by itself."""
    if mode.current().inside_xla or not (tf.is_symbolic_tensor(x) and _in_this_graph(x)):
        return {}
    return vars(x).setdefault("_tfops_notes", {}).setdefault(mode.current(), {})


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


def _dense(gradient: tf.Tensor | tf.IndexedSlices, shape: tf.TensorShape) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # `convert_to_tensor` does this too, with a warning
        rows = gradient.dense_shape[0]
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    gradient.set_shape(shape)
    return gradient


def _differentiable(x: tf.Tensor) -> tf.Tensor:
    """A reshape makes the gradient of `x` dense, which forward mode needs of a backward pass."""
    return _dense(tf.reshape(x, tf.shape(x)), x.shape) if x.dtype.is_floating else x


# Tracing a function once, for every length.


def no_autograph(function: Callable[P, R]) -> Callable[P, R]:
    """Keep AutoGraph out of a public op: it has nothing to convert, and would slow tracing."""
    return tf.autograph.experimental.do_not_convert(function)


def spec_of(x: tf.Tensor, open_axes: int) -> tf.TensorSpec:
    """The spec of `x`, with the axes `[:open_axes]` unknown."""
    sizes = x.shape.as_list()
    return tf.TensorSpec([None] * len(sizes[:open_axes]) + sizes[open_axes:], x.dtype)


def name_of(body: Callable[..., Any]) -> str:
    return f"tfops_{body.__name__.lstrip('_')}"


def traced(body: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`body` as a function of `(specs, tensors, options)`, traced once for each mode and the rest.

    The `settings` are those of `tf.function`. `tf.config.run_functions_eagerly` turns this off.
    """

    @functools.lru_cache(maxsize=256)
    def graph(specs: Any, options: Any, now: mode.Mode) -> Any:
        # Don't use a closure here. TensorFlow would count every kernel's traces as one function's,
        # and warn of retracing.
        bound: Any = functools.partial(_call, body, options)
        bound.__name__ = name_of(body)
        with mode.fixed(now), tf.init_scope():
            return tf.function(bound, specs, autograph=False, **settings).get_concrete_function()

    def run(specs: Any, tensors: Any, options: dict[str, Any]) -> Any:
        if tf.executing_eagerly() and tf.config.functions_run_eagerly():
            return body(*tensors, **options)
        return graph(tuple(specs), tuple(options.items()), mode.current())(*tensors)

    return run


def _call(body: Callable[..., Any], options: Any, *tensors: tf.Tensor) -> Any:
    return body(*tensors, **dict(options))


def shared(body: Callable[P, R]) -> Callable[P, R]:
    """Trace the function once for all the layers of a model, so that its first step comes sooner.

    Its positional arguments are nests of tensors whose first axis varies, and its keywords are
    constants. It must not call an `Op`.
    """
    graph = traced(body)

    @functools.wraps(body)
    def run(*tensors: P.args, **options: P.kwargs) -> R:
        # A call would hide its sizes from XLA, and make the host wait for a GPU.
        now = mode.current()
        if tf.executing_eagerly() or now.fixed_shapes or not now.allows_branches:
            return body(*tensors, **options)
        return graph(tf.nest.map_structure(lambda x: spec_of(x, 1), tensors), tensors, options)

    return run


def one_call(*open_axes: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make an eager call of the function one call of a graph, since each eager op costs 50 us.

    Its positional arguments are tensors, of which the i-th has `open_axes[i]` leading axes that
    vary, and its keywords are constants.
    """

    def decorate(body: Callable[P, R]) -> Callable[P, R]:
        graph = traced(body)

        @functools.wraps(body)
        def run(*tensors: P.args, **options: P.kwargs) -> R:
            if not tf.executing_eagerly():
                return body(*tensors, **options)
            # Forward mode fails on a graph that nested tapes have extended.
            if mode.current().forward or followed_forward(tensors):
                with mode.in_forward_mode():
                    return body(*tensors, **options)
            try:
                return graph(map(spec_of, tensors, open_axes), tensors, options)
            except tf.errors.InvalidArgumentError as error:
                failure = error
            body(*tensors, **options)  # op by op, a failed check raises its bare message
            raise failure

        return run

    return decorate
