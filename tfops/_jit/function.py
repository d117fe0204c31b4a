"""A function in two steps: a plain one that adds filler and raises, around one XLA program."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks, mode, room
from tfops._core.op import Op, no_autograph
from tfops._jit import sizes
from tfops._jit.filler import Filler
from tfops._jit.operators import operators_with_filler
from tfops._jit.verdict import checks_in, enforced, passed, verdict_of

_WIDTH = tf.TensorSpec([None, None, 0])
_ONLY_READING = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_TEXT = (
    "Under `tfops.jit`, text must be turned into ids first, since XLA has no strings and no lookup "
    "tables. Move `TextVectorization`, `StringLookup` and the like out of the model and into the "
    "data: `dataset.map(lambda text, label: (vectorize(text), label))`. Received: {}"
)


@dataclasses.dataclass
class _Trace:
    """What the plain step must know about one trace of the program."""

    # The levels of rows whose longest it uses, and for each whether it must be exact.
    widths: set[tuple[int, bool]] = dataclasses.field(default_factory=set)
    messages: list[str] = dataclasses.field(default_factory=list)
    custom_gradient: str | None = None  # as in `Filler`
    undoing: Any = None  # the program that also undoes a bad batch's assignments


def compiled(function: Callable[..., Any], autograph: bool) -> Any:
    program = _Program(function, autograph)
    eager = tf.function(program.run, autograph=False, reduce_retracing=True)

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if room.in_jit() or not mode.can_jit():
            return function(*args, **kwargs)
        return (eager if tf.executing_eagerly() else program.run)((args, kwargs))

    return no_autograph(run)


class _Program:
    def __init__(self, function: Callable[..., Any], autograph: bool) -> None:
        self._traces: weakref.WeakKeyDictionary[tf.Graph, _Trace] = weakref.WeakKeyDictionary()

        def tfops_jit(arguments: Any, widths: list[tf.Tensor]) -> Any:
            with _tracing():
                args, kwargs = self._enter(arguments, widths)
                return self._leave(function(*args, **kwargs))

        self._inner = tf.function(
            tfops_jit, jit_compile=True, autograph=autograph, reduce_retracing=True
        )

    def run(self, arguments: Any) -> Any:
        """The plain step. It must run in a graph, where the sizes of flat values are unknown."""
        leaves = list(map(_prepared, tf.nest.flatten(arguments)))
        ragged = [x for x in leaves if isinstance(x, tf.RaggedTensor)]
        levels = [splits for x in ragged for splits in x.nested_row_splits]
        arguments = tf.nest.pack_sequence_as(arguments, leaves)
        program = self._inner.get_concrete_function(arguments, [_WIDTH] * len(levels))
        trace = self._traces[program.graph]

        totals = [total for x in ragged for total in sizes.totals_of(x)]
        slots = iter(
            sizes.slots_for(totals, ragged[0].ragged_rank - 1, bool(trace.widths)) if totals else ()
        )
        arguments = _each_ragged(
            lambda x: sizes.filled(x, [next(slots) for _ in range(x.ragged_rank)]), arguments
        )
        widths = [
            sizes.width_of(splits, (i, False) in trace.widths, (i, True) in trace.widths)
            for i, splits in enumerate(levels)
        ]
        if trace.messages and trace.undoing is None:
            trace.undoing = _undoing(program)
        results, verdict = (trace.undoing or program)(arguments, widths)
        results = _each_ragged(sizes.trimmed, results)
        token = tf.constant(0) if verdict is None else enforced(verdict, trace.messages)
        wait = functools.partial(_after, token, trace.custom_gradient)
        return tf.nest.map_structure(wait, results, expand_composites=True)

    @no_autograph
    def _enter(self, arguments: Any, widths: list[tf.Tensor]) -> Any:
        trace = self._traces[tf.compat.v1.get_default_graph()] = _Trace()
        levels = iter(enumerate(widths))

        def longest(level: int, width: tf.Tensor, exact: bool) -> tf.Tensor:
            trace.widths.add((level, exact))
            return tf.shape(width)[int(exact)]

        def enter(x: tf.RaggedTensor) -> tf.RaggedTensor:
            for splits in x.nested_row_splits:
                room.set_longest(splits, functools.partial(longest, *next(levels)))
            return room.closed(x)

        return _each_ragged(enter, arguments)

    @no_autograph
    def _leave(self, results: Any) -> tuple[Any, tf.Tensor | None]:
        graph = tf.compat.v1.get_default_graph()
        for op in graph.get_operations():
            if op.type.startswith("LookupTable"):
                raise ValueError(_TEXT.format(f"the lookup `{op.name}`"))
        filler = Filler(graph)
        tf.nest.map_structure(filler.check_result, results)
        self._traces[graph].custom_gradient = filler.custom_gradient
        if not (found := checks_in(graph, filler.is_count, filler.is_steps)):
            return results, None
        verdict, self._traces[graph].messages = verdict_of(found)
        return results, verdict


@no_autograph
@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with mode.jitting(), operators_with_filler():
        yield


def _each_ragged(change: Callable[[tf.RaggedTensor], Any], nest: Any) -> Any:
    return tf.nest.map_structure(lambda x: change(x) if isinstance(x, tf.RaggedTensor) else x, nest)


def _prepared(x: Any) -> Any:
    """An argument as a tensor, with no size that the filler will change."""
    x = tf.constant(x) if isinstance(x, np.ndarray) else x
    if tf.is_tensor(x) and x.dtype == tf.string:
        raise ValueError(_TEXT.format(f"strings of shape {x.shape}"))
    if not isinstance(x, tf.RaggedTensor):
        return x
    return tf.RaggedTensor.from_nested_row_splits(
        x.flat_values, x.nested_row_splits, validate=False
    )


def _undoing(program: Any) -> Any:
    """`program`, and then putting back what it assigned to variables if its verdict is bad."""
    handles = program.captured_inputs
    captured = zip(handles, program.inputs[len(program.inputs) - len(handles) :], strict=True)
    written = {
        id(handle)
        for handle, x in captured
        if x.dtype == tf.resource and any(op.type not in _ONLY_READING for op in x.consumers())
    }
    variables = [x for x in program.variables if id(x.handle) in written]
    if not variables:
        return program

    def tfops_jit(arguments: Any, widths: list[tf.Tensor]) -> Any:
        def read() -> list[tf.Tensor]:
            return [tf.raw_ops.ReadVariableOp(resource=x.handle, dtype=x.dtype) for x in variables]

        before = read()
        results, verdict = program(arguments, widths)
        good = passed(verdict)
        for x, new, old in zip(variables, read(), before, strict=True):
            tf.raw_ops.AssignVariableOp(resource=x.handle, value=tf.where(good, new, old))
        return results, verdict

    whole = tf.function(tfops_jit, jit_compile=True, autograph=False)
    return whole.get_concrete_function(*program.structured_input_signature[0])


def _after(token: tf.Tensor, custom_gradient: str | None, y: Any) -> Any:
    """`y`, and its gradient, once the verdict has been enforced."""

    def backward(g: tf.Tensor, y: tf.Tensor, token: tf.Tensor) -> tf.Tensor:
        if custom_gradient:
            raise ValueError(
                "A tape around a `tfops.jit` function must not meet a custom gradient of flat "
                "values, which could count their filler unseen. Put the tape inside the function. "
                f"Received: the custom gradient `{custom_gradient}`"
            )
        return checks.after(token, g)

    if not tf.is_tensor(y):
        return y
    if not y.dtype.is_floating:
        return checks.after(token, y)
    return Op(lambda y, token: checks.after(token, y), backward)(y, layout=(token,))
