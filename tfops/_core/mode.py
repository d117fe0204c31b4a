"""What decides how an op runs: the XLA setting, and the target that its graph is made for."""

import contextlib
import contextvars
import enum
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core.warn import warn


class Target(enum.Enum):
    NATIVE = "a raw op, or a layer in training"
    PORTABLE = "a layer outside training, or `without_xla`: a converter may read the graph"
    EXPORT = "`export_saved_model`: the graph may be converted, or compiled whole, later"
    XLA = "inside a function that the caller compiles whole"
    PADDED = "the same, on a padded batch whose masked steps are one more row, the spare row"


class Mode(NamedTuple):
    xla: bool | str  # True, False or "auto"
    target: Target
    gpu: bool  # whether one is visible
    forward: bool = False  # whether a `ForwardAccumulator` follows the op, which then runs plain

    def compiles(self, pays_on_cpu: bool = False, pays_on_gpu: bool = False) -> bool:
        """Whether XLA compiles a kernel by itself."""
        if self.xla == "auto":
            return self.target is Target.NATIVE and (pays_on_gpu if self.gpu else pays_on_cpu)
        return bool(self.xla) and not self.inside_xla

    @property
    def on_cpu(self) -> bool:
        """Whether an op may use loops and TensorFlow ops that suit a CPU alone."""
        return self.target is Target.NATIVE and not (self.gpu or self.forward)

    @property
    def on_gpu(self) -> bool:
        """Whether the host launches each op on a GPU, and waits whenever it reads a result."""
        return self.gpu and not self.inside_xla

    @property
    def straight(self) -> bool:
        """Whether an op must have no loop or branch over features.

        A GPU would wait at each, and forward mode can't follow them in a graph.
        """
        return self.on_gpu or self.forward

    @property
    def portable(self) -> bool:
        """Whether a converter may read the graph."""
        return self.target in (Target.PORTABLE, Target.EXPORT)

    @property
    def fixed_shapes(self) -> bool:
        """Whether XLA may compile the whole graph, so that values should decide no shape."""
        return self.target is Target.EXPORT or self.inside_xla

    @property
    def shares_traces(self) -> bool:
        """Whether index work may be a call of a function.

        A call hides its sizes from XLA, and makes the host wait for a GPU.
        """
        return not (self.fixed_shapes or self.straight)

    @property
    def inside_xla(self) -> bool:
        return self.target in (Target.XLA, Target.PADDED)

    @property
    def has_spare_row(self) -> bool:
        return self.target is Target.PADDED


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
_INSIDE_XLA: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()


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

    It overrides `set_xla`, in the calling thread only. A `tf.function` keeps the choice it was
    traced under, so trace a new one inside the context.

    >>> with tfops.without_xla():
    ...     tfops.raw.shuffle_channel([[0.0, 1.0, 2.0, 3.0]], 2).numpy()
    array([[0., 2., 1., 3.]], dtype=float32)
    """
    asked = _ASKED.get() or Mode(False, Target.PORTABLE, _has_gpu())
    return _setting(_ASKED, asked._replace(xla=False))


def for_layer(training: Any) -> contextlib.AbstractContextManager[None]:
    """The mode for a layer's call.

    A layer can't tell `predict` from `model.export()`, so outside training it uses only ops that
    converters can read.
    """
    own = None if training is True else Mode(_xla, Target.PORTABLE, _has_gpu())
    return _setting(_ASKED, _ASKED.get() or own)


def exporting(xla: bool) -> contextlib.AbstractContextManager[None]:
    """The mode for an export. It ignores this machine's devices, since another may serve it."""
    return _setting(_ASKED, Mode(xla, Target.EXPORT, gpu=False))


def spare_row(present: bool) -> contextlib.AbstractContextManager[None]:
    """Inside a caller's XLA function, tell the ops whether their rows end with a spare one."""
    now = current()
    target = Target.PADDED if present else Target.XLA
    return fixed(now._replace(target=target)) if now.inside_xla else contextlib.nullcontext()


def in_forward_mode() -> contextlib.AbstractContextManager[None]:
    return fixed(current()._replace(xla=False, forward=True))


def fixed(mode: Mode) -> contextlib.AbstractContextManager[None]:
    """Use `mode` in an op's inner graphs, and in its backward pass, which is traced later."""
    return _setting(_FIXED, mode)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Mode | None], mode: Mode | None) -> Iterator[None]:
    token = variable.set(mode)
    try:
        yield
    finally:
        variable.reset(token)


def current() -> Mode:
    if mode := _FIXED.get():
        return mode
    if _inside_xla():
        return Mode(False, Target.XLA, _has_gpu())
    if mode := _ASKED.get():
        return mode
    gpu = _has_gpu()
    # A GPU that TensorFlow wasn't built for comes from a plug-in, such as Apple's, without XLA.
    has_xla = tf.test.is_built_with_xla() and (not gpu or tf.test.is_built_with_gpu_support())
    return Mode(_xla if has_xla else _xla is True, Target.NATIVE, gpu)


def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def _inside_xla() -> bool:
    """Whether the graph that is being traced will be compiled by XLA as a whole.

    TensorFlow has no public way to ask, but it marks each `cond` that it traces for XLA.
    """
    # An `init_scope` counts as inside a function, but it runs eagerly.
    if tf.executing_eagerly() or not tf.inside_function():
        return False
    graph = tf.compat.v1.get_default_graph()
    if graph not in _INSIDE_XLA:
        marked = tf.cond(tf.constant(True), lambda: 0, lambda: 0).op.inputs[0].op.node_def.attr
        _INSIDE_XLA[graph] = "_xla_propagate_compile_time_consts" in marked
    return _INSIDE_XLA[graph]


def warn_if_compiled() -> None:
    """Warn if XLA is compiling the graph. Call this where the lengths of rows decide a shape."""
    if not tf.executing_eagerly() and current().target is Target.XLA:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warn(
        "tfops is working on ragged or masked rows inside a function that XLA compiles as a whole, "
        "so each batch with new lengths will compile again. Pass `jit_compile=False` to "
        "`model.compile`, whose default is to compile on a GPU, or to your `tf.function`."
    )
