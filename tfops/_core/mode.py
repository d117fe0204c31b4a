"""Where an op's graph will run, and so what it may hold.

Only the core's primitives, and the `design` function of an op, look at the mode. Other code asks
`room.py` whether shapes are fixed and rows have filler.
"""

import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core.private import is_traced_for_xla


class Mode(NamedTuple):
    xla: bool | str  # the setting of `set_xla`
    gpu: bool  # whether one is visible
    convertible: bool = False  # a converter may read the graph, as it may a layer's inference
    portable: bool = False  # the graph may also be compiled whole, later
    inside_xla: bool = False  # the caller compiles the whole graph
    room: bool = False  # and ragged batches may have filler, as `room.py` describes
    jit: bool = False  # and that caller is `tfops.jit`
    forward: bool = False  # a `ForwardAccumulator` follows the op

    def compiles(self, pays_on_cpu: bool = False, pays_on_gpu: bool = False) -> bool:
        """Whether XLA compiles a kernel by itself."""
        if self.xla == "auto":
            return not self.convertible and (pays_on_gpu if self.gpu else pays_on_cpu)
        return bool(self.xla)

    @property
    def cpu_only(self) -> bool:
        """Whether the graph has to suit nothing but TensorFlow on a CPU."""
        return not (self.gpu or self.convertible or self.inside_xla or self.forward)

    @property
    def host_launches_ops(self) -> bool:
        """Whether the host launches each op on a GPU, and waits whenever it reads a result."""
        return self.gpu and not self.inside_xla

    @property
    def allows_branches(self) -> bool:
        """A GPU would wait at each branch or loop, and forward mode can't follow one in a graph."""
        return not (self.host_launches_ops or self.forward)

    @property
    def allows_sorted_segments(self) -> bool:
        """TensorFlow's sorted segment ops are the fastest on a CPU, but XLA can't compile them."""
        return not (self.gpu or self.fixed_shapes or self.forward)

    @property
    def fixed_shapes(self) -> bool:
        """Whether XLA may compile the whole graph, so that values should decide no shape."""
        return self.portable or self.inside_xla


def _from_environment() -> bool | str:
    value = os.environ.get("TFOPS_XLA") or "auto"
    if value not in ("1", "0", "auto"):
        raise ValueError(f"`TFOPS_XLA` must be 1, 0 or auto. Received: TFOPS_XLA={value!r}")
    return value if value == "auto" else value == "1"


_xla = _from_environment()
# `_ASKED` is the mode that a context or a layer has asked for. `_FIXED` is the mode of the op that
# is running.
_ASKED: contextvars.ContextVar[Mode | None] = contextvars.ContextVar("tfops_asked", default=None)
_FIXED: contextvars.ContextVar[Mode | None] = contextvars.ContextVar("tfops_fixed", default=None)
_JITTED: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar("tfops_jit", default=None)


def set_xla(mode: bool | str) -> None:
    """Choose, for the whole process, which of tfops's operations XLA compiles.

    The variable `TFOPS_XLA` (`1`, `0` or `auto`) gives the first value. A `tf.function` keeps the
    choice it was traced under, so call this before `fit`.

    Args:
        mode: `True` compiles all that can be compiled, and `False` nothing. `"auto"`, the default,
            compiles where that pays: not in a layer's inference, and never on a device without XLA.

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
    """A context in which tfops runs and traces as plain TensorFlow, for converters and debugging.

    A graph that is traced here can be converted, or compiled whole by XLA later. This overrides
    `set_xla`, in the calling thread only. A `tf.function` keeps the choice it was traced under, so
    trace a new one inside the context.

    >>> with tfops.without_xla():
    ...     tfops.raw.shuffle_channel([[0.0, 1.0, 2.0, 3.0]], 2).numpy()
    array([[0., 2., 1., 3.]], dtype=float32)
    """
    asked = _ASKED.get() or Mode(False, _has_gpu(), convertible=True)
    return _setting(_ASKED, asked._replace(xla=False, portable=True))


def for_layer(training: Any) -> contextlib.AbstractContextManager[None]:
    """The mode for a layer's call.

    A layer can't tell `predict` from `model.export()`, so outside training it uses only ops that
    converters can read.
    """
    own = None if training is True else Mode(_xla, _has_gpu(), convertible=True)
    return _setting(_ASKED, _ASKED.get() or own)


def exporting(xla: bool) -> contextlib.AbstractContextManager[None]:
    """The mode for an export. It ignores this machine's devices, since another may serve it."""
    return _setting(_ASKED, Mode(xla, gpu=False, convertible=True, portable=True))


def with_room(room: bool) -> contextlib.AbstractContextManager[None]:
    """Inside a caller's XLA function, tell the ops whether their rows have filler."""
    now = current()
    unchanged = now.jit or not now.inside_xla or now.room == room
    return contextlib.nullcontext() if unchanged else fixed(now._replace(room=room))


def jitting() -> contextlib.AbstractContextManager[None]:
    """The mode for the graph that `tfops.jit` is tracing. It doesn't reach any inner graphs."""
    return _setting(_JITTED, tf.compat.v1.get_default_graph())


def can_jit() -> bool:
    """False where the caller has asked for plain TensorFlow, or the device has no XLA."""
    asked = _ASKED.get()
    plain = asked is not None and asked.xla is False
    return _has_xla() and not (plain or tf.config.functions_run_eagerly())


def in_forward_mode() -> contextlib.AbstractContextManager[None]:
    return fixed(current()._replace(xla=False, forward=True))


def fixed(mode: Mode) -> contextlib.AbstractContextManager[None]:
    """Use `mode` in an op's inner graphs, and in its backward pass, which is traced later."""
    return _setting(_FIXED, mode)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def current() -> Mode:
    if mode := _FIXED.get():
        return mode
    if (graph := _JITTED.get()) is not None and graph is tf.compat.v1.get_default_graph():
        return Mode(False, _has_gpu(), inside_xla=True, room=True, jit=True)
    if is_traced_for_xla():
        return Mode(False, _has_gpu(), inside_xla=True)
    if mode := _ASKED.get():
        return mode
    return Mode(_xla if _has_xla() else _xla is True, _has_gpu())


def _has_xla() -> bool:
    """A GPU that TensorFlow wasn't built for comes from a plug-in, such as Apple's, without XLA."""
    return tf.test.is_built_with_xla() and (tf.test.is_built_with_gpu_support() or not _has_gpu())


def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def warn_if_compiled() -> None:
    """Warn if XLA is compiling the graph. Call this where the lengths of rows decide a shape."""
    if not tf.executing_eagerly() and (now := current()).inside_xla and not now.room:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "tfops is working on ragged or masked rows inside a function that XLA compiles as a whole, "
        "so each batch with new lengths will compile again. Pass `jit_compile=False` to "
        "`model.compile`, whose default is to compile on a GPU, or to your `tf.function`. "
        "`tfops.jit` compiles a model or a function for all lengths.",
        stacklevel=2,
    )
