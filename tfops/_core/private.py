"""Every reliance on TensorFlow beyond its documentation.

`tests/_core/test_private.py` fails if TensorFlow stops behaving in these ways. `Op` also
relies on the one that `accumulators_following` describes.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.ragged import ragged_tensor, ragged_where_op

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


_REPLACING = threading.RLock()


@contextlib.contextmanager
def _replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original first. Other threads meet it too, so it must let them through."""
    with _REPLACING:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        try:
            yield
        finally:
            setattr(owner, name, original)


def aligning_ragged_operands(
    align: Callable[[list[Any]], list[Any]],
) -> contextlib.AbstractContextManager[None]:
    """Let `align` change the operands of `x + y`, `tf.concat` and the like on ragged tensors.

    Unless two operands share their very rows, TensorFlow broadcasts them with ops whose shapes
    depend on the lengths. It has no public hook, but each such op first passes its operands through
    one function.
    """

    def match(original: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        return original(*align(list(operands)), **options)

    return _replaced(ragged_tensor, "match_row_splits_dtypes", match)


def slicing_ragged_rows(sliced: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Make `x[key]` call `sliced(original, x, key)`, since XLA has no op for TensorFlow's way."""
    return _replaced(tf.RaggedTensor, "__getitem__", sliced)


def choosing_ragged_values(chosen: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Make `tf.where` on ragged tensors call `chosen(original, condition, x, y)`, likewise.

    Keras's `Embedding` needs it for nested rows.
    """
    return _replaced(ragged_where_op, "_elementwise_where_v2", chosen)


def gradient_scope(op: tf.Operation) -> tuple[int, str]:
    """How often a tape has differentiated to make `op`, and its name as in the forward pass."""
    name = op.name.replace("gradient_tape/", "")
    return op.name.count("gradient_tape/"), name


def makes_indexed_slices(op: tf.Operation) -> bool:
    """For an op of a gradient: whether it gives the values or indices for a gather from a table.

    Those are reshaped to the `Size` of the indices, which no other gradient does.
    """
    sources = [op.inputs[1].op] if op.type == "Reshape" else []
    for _ in range(2):
        sources += [x.inputs[0].op for x in sources if x.type in ("ConcatV2", "ExpandDims")]
    return any(x.type == "Size" for x in sources)


def is_guarded_assert(op: tf.Operation) -> bool:
    """`tf.debugging` puts an assertion that prints tensors in a branch, on the same condition."""
    return op.type in ("If", "StatelessIf") and op.name.endswith("AssertGuard")
