"""How the ops run here and now: compiled or plain, and what the graph being traced is for."""

import contextlib
import contextvars
import functools
import os
import types
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf


class Mode(NamedTuple):
    xla: bool | str  # True, False or "auto"
    gpu: bool  # whether one is visible
    portable: bool  # whether to do without loops and sparse matrices, which converters can't follow
    exported: bool  # whether the graph may run anywhere later, quantised too
    transient: bool  # whether the graph is a step of Keras's, which no converter will see
    inside_xla: bool  # whether the caller compiles the whole graph

    def compiles(self, pays_on_cpu: bool) -> bool:
        if self.inside_xla:
            return False
        return self.gpu or pays_on_cpu if self.xla == "auto" else bool(self.xla)


def _from_environment() -> bool | str:
    value = os.environ.get("TFOPS_XLA") or "auto"
    if value not in ("1", "0", "auto"):
        raise ValueError(f"`TFOPS_XLA` must be 1, 0 or auto. Received: TFOPS_XLA={value!r}")
    return value if value == "auto" else value == "1"


_xla = _from_environment()
_OVERRIDES: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar(
    "tfops_mode", default=types.MappingProxyType({})
)
_INSIDE_XLA: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()


def set_xla(mode: bool | str) -> None:
    """Choose, for the whole process, which kernels XLA compiles.

    The variable `TFOPS_XLA` (`1`, `0` or `auto`) gives the first value. A `tf.function` keeps the
    choice it was traced under, so call this before `fit`.

    Args:
        mode: `True` compiles every kernel and `False` none. `"auto"`, the default, compiles where
            that pays: not in a layer's inference, and never on a device without XLA.

    >>> tfops.set_xla(False)
    >>> tfops.raw.shuffle_channel([[0.0, 1.0, 2.0, 3.0]], 2).numpy()
    array([[0., 2., 1., 3.]], dtype=float32)
    >>> tfops.set_xla("auto")
    """
    global _xla
    if not (isinstance(mode, bool) or (isinstance(mode, str) and mode == "auto")):
        raise ValueError(f"`mode` must be True, False or 'auto'. Received: mode={mode!r}")
    _xla = mode


def without_xla() -> contextlib.AbstractContextManager[None]:
    """Run and trace the kernels as plain TensorFlow, in one pass, for converters and debugging.

    It overrides `set_xla`, in the calling thread only. A `tf.function` keeps the choice it was
    traced under, so trace a new one inside the context. The algorithms stay the same.

    >>> with tfops.without_xla():
    ...     tfops.raw.shuffle_channel([[0.0, 1.0, 2.0, 3.0]], 2).numpy()
    array([[0., 2., 1., 3.]], dtype=float32)
    """
    return using(xla=False, portable=True)


def for_layer(training: Any, transient: bool) -> contextlib.AbstractContextManager[None]:
    """Outside training, "auto" is plain: no request waits for XLA, and no export holds it."""
    if training is True:
        return using(transient=transient)
    xla = _OVERRIDES.get().get("xla", _xla)
    return using(xla=xla is True, **{"transient" if transient else "portable": True})


def exporting(xla: bool) -> contextlib.AbstractContextManager[None]:
    return using(xla=xla, portable=True, exported=True)


@contextlib.contextmanager
def using(**fields: Any) -> Iterator[None]:
    """Fix some fields of the `Mode`, in this thread."""
    token = _OVERRIDES.set({**_OVERRIDES.get(), **fields})
    try:
        yield
    finally:
        _OVERRIDES.reset(token)


def current() -> Mode:
    fields = _OVERRIDES.get()
    if len(fields) < len(Mode._fields):
        gpu = bool(tf.config.get_visible_devices("GPU"))
        # A GPU that TensorFlow wasn't built for comes from a plug-in, such as Apple's, without XLA.
        has_xla = tf.test.is_built_with_xla() and (not gpu or tf.test.is_built_with_gpu_support())
        xla = False if _xla == "auto" and not has_xla else _xla
        found = {"xla": xla, "gpu": gpu, "portable": False, "exported": False, "transient": False}
        fields = {**found, "inside_xla": _inside_xla(), **fields}
    return Mode(**fields)


def _inside_xla() -> bool:
    """TensorFlow has no public way to ask, but it marks each `cond` that it traces for XLA."""
    if tf.executing_eagerly() or not tf.inside_function():  # an `init_scope` is both
        return False
    graph = tf.compat.v1.get_default_graph()
    if graph not in _INSIDE_XLA:
        marked = tf.cond(tf.constant(True), lambda: 0, lambda: 0).op.inputs[0].op.node_def.attr
        _INSIDE_XLA[graph] = "_xla_propagate_compile_time_consts" in marked
    return _INSIDE_XLA[graph]


def warn_if_compiled() -> None:
    """Call this where the lengths of rows decide a shape."""
    if not tf.executing_eagerly() and current().inside_xla:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "tfops is working on ragged or masked rows inside a function that XLA compiles as a whole, "
        "so each batch with new lengths will compile again. Pass `jit_compile=False` to "
        "`model.compile`, whose default is to compile on a GPU, or to your `tf.function`.",
        stacklevel=2,
    )
