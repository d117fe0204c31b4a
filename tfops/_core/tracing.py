"""Tracing a function once, for every length."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core import mode
from tfops._core.op import followed_forward

P = ParamSpec("P")
R = TypeVar("R")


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
        if tf.executing_eagerly() or not mode.current().shares_traces:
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
