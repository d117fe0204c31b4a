"""Tracing a function once, for every length."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core import mode

P = ParamSpec("P")
R = TypeVar("R")


def no_autograph(function: Callable[P, R]) -> Callable[P, R]:
    """Keep AutoGraph out of a public op: it has nothing to convert, and would slow tracing."""
    return tf.autograph.experimental.do_not_convert(function)


def spec_of(x: tf.Tensor, open_axes: int) -> tf.TensorSpec:
    """The spec of `x`, with the axes `[:open_axes]` unknown."""
    sizes = x.shape.as_list()
    return tf.TensorSpec([None] * len(sizes[:open_axes]) + sizes[open_axes:], x.dtype)


def traced(body: Callable[..., Any], specs: Any, options: Any, **settings: Any) -> Any:
    """`body` as a `tf.function`, with `options` as its keywords."""
    # Not a closure: TensorFlow would count all kernels' traces as one function's, and warn.
    bound: Any = functools.partial(_call, body, options)
    bound.__name__ = name_of(body)
    return tf.function(bound, input_signature=specs, autograph=False, **settings)


def _call(body: Callable[..., Any], options: Any, *tensors: tf.Tensor) -> Any:
    return body(*tensors, **dict(options))


def name_of(body: Callable[..., Any]) -> str:
    return f"tfops_{body.__name__.lstrip('_')}"


def one_call(*open_axes: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make an eager call of the function one call of a graph, since each eager op costs 50 us.

    Its positional arguments are tensors, of which the i-th has `open_axes[i]` leading axes that
    vary, and its keywords are constants. `tf.config.run_functions_eagerly` turns this off.
    """

    def decorate(body: Callable[P, R]) -> Callable[P, R]:
        @functools.lru_cache(maxsize=256)
        def graph(specs: Any, options: Any, now: mode.Mode) -> Any:
            with mode.using(**now._asdict()):
                return traced(body, specs, options).get_concrete_function()

        @functools.wraps(body)
        def run(*tensors: P.args, **options: P.kwargs) -> R:
            if tf.executing_eagerly() and not tf.config.functions_run_eagerly():
                specs = tuple(map(spec_of, tensors, open_axes))
                try:
                    return graph(specs, tuple(options.items()), mode.current())(*tensors)
                except tf.errors.InvalidArgumentError:
                    pass  # op by op, a failed check raises its message without the graph's noise
                except (TypeError, SystemError):
                    pass  # forward mode can raise these on a graph that a tape has already extended
            return body(*tensors, **options)

        return run

    return decorate


def traced_once(body: Callable[P, R], open_axes: int) -> Callable[P, R]:
    """Make `body` one function that all graphs call, since a copy in each is slow to optimise.

    Its positional arguments are nests of tensors, whose first `open_axes` axes vary, and its
    keywords are constants.
    """

    @functools.lru_cache(maxsize=256)
    def graph(specs: Any, options: Any, now: mode.Mode) -> Any:
        apart = {"_noinline": True} if _stays_apart(now) else {}
        with mode.using(**now._asdict()), tf.init_scope():
            function = traced(body, specs, options, experimental_attributes=apart)
            return function.get_concrete_function()

    @functools.wraps(body)
    def run(*tensors: P.args, **options: P.kwargs) -> R:
        now = mode.current()
        if tf.executing_eagerly() or now.inside_xla:
            return body(*tensors, **options)
        specs = tf.nest.map_structure(lambda x: spec_of(x, open_axes), tensors)
        return graph(specs, tuple(options.items()), now)(*tensors)

    return run


def _stays_apart(now: mode.Mode) -> bool:
    """Converters must inline every call, and on a GPU a call could move its indices."""
    return now.transient and not (now.portable or now.gpu)


def shared(body: Callable[P, R]) -> Callable[P, R]:
    """`traced_once` in the steps that Keras traces, where each op delays the first batch."""
    once = traced_once(body, open_axes=1)

    @functools.wraps(body)
    def run(*tensors: P.args, **options: P.kwargs) -> R:
        if tf.executing_eagerly() or not _stays_apart(mode.current()):
            return body(*tensors, **options)
        return once(*tensors, **options)

    return run
