"""Every reliance on TensorFlow beyond its documentation.

`tests/_core/test_private.py` fails if TensorFlow stops behaving in these ways.
"""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_TRACED_FOR_XLA: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()
# `_probe` writes its answer here, since in a graph a custom gradient takes only tensors.
_ASKED: contextvars.ContextVar[list[bool]] = contextvars.ContextVar("tfops_probe")


def is_traced_for_xla() -> bool:
    """Whether the graph that is being traced will be compiled by XLA as a whole.

    TensorFlow has no public way to ask, but it marks each `cond` that it traces for XLA.
    """
    # An `init_scope` counts as inside a function, but it runs eagerly.
    if tf.executing_eagerly() or not tf.inside_function():
        return False
    graph = tf.compat.v1.get_default_graph()
    if graph not in _TRACED_FOR_XLA:
        marked = tf.cond(tf.constant(True), lambda: 0, lambda: 0).op.inputs[0].op.node_def.attr
        _TRACED_FOR_XLA[graph] = "_xla_propagate_compile_time_consts" in marked
    return _TRACED_FOR_XLA[graph]


def accumulators_following(tensors: Any) -> int:
    """How many `ForwardAccumulator`s follow any of the `tensors`.

    TensorFlow has no public way to ask, but each accumulator calls a custom gradient at once.
    """
    asked: list[bool] = []
    if floats := [x for x in tensors if x.dtype.is_floating]:
        _ASKED.set(asked)
        _probe(*floats)
    return len(asked)


@tf.custom_gradient
def _probe(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    asked, count = _ASKED.get(), len(tensors)

    def gradient(_: tf.Tensor) -> list[None]:
        asked.append(True)
        return [None] * count

    return tensors[0], gradient


def off_tape(x: tf.Tensor) -> tf.Tensor:
    """Hide `x` from the active tapes.

    Tapes keep recording inside `custom_gradient`. A kernel that they see is rebuilt to return its
    intermediate values, which undoes XLA's fusion and keeps the windows alive. In a graph,
    `stop_gradient` would also cut plain autodiff, whereas `create_op` only bypasses the tapes.
    """
    if tf.executing_eagerly():
        return tf.stop_gradient(x)
    return tf.compat.v1.get_default_graph().create_op("Identity", [x], [x.dtype]).outputs[0]
