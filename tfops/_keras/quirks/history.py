"""The graphs that Keras records: of a model, and of a symbolic tensor that has no model yet.

`keras.utils.get_source_inputs` follows every path, so its time doubles with each residual block.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from tfops._keras.quirks.copying import is_plain_graph

T = TypeVar("T")


def upstream(
    tensors: Iterable[keras.KerasTensor], stop: Callable[[keras.Operation], bool]
) -> tuple[list[keras.KerasTensor], list[keras.Operation]]:
    """`tensors` and those that they were computed from, and the operations that made them.

    The search doesn't go past an operation for which `stop` is true.
    """
    found, operations = list(tensors), {}
    for x in found:
        operation, call, _ = getattr(x, "_keras_history", None) or (None, 0, 0)
        if operation is not None and (id(operation), call) not in operations:
            operations[id(operation), call] = operation
            found += [] if stop(operation) else operation._inbound_nodes[call].input_tensors
    return found, list(operations.values())


def attached_mask(x: Any) -> Any:
    """Unlike `masks.mask_of`, this calls no layer, so it adds nothing to a graph."""
    return getattr(x, "_keras_mask", None)


class Call(NamedTuple):
    """One use of an operation in a model. Its tensors are symbolic."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]

    def filled(self, value_of: Callable[[keras.KerasTensor], Any]) -> Any:
        """The `args` and `kwargs`, with a value in place of each tensor."""
        return keras.tree.map_structure(
            lambda x: value_of(x) if isinstance(x, keras.KerasTensor) else x,
            (self.args, self.kwargs),
        )


def functional(model: keras.Model) -> keras.Model:
    """The Functional model that a Sequential one runs, or else `model` itself."""
    return model._functional if isinstance(model, keras.Sequential) else model


def calls_of(model: keras.Model) -> list[Call]:
    """The calls that a Functional or Sequential model makes, in order."""
    depths = functional(model)._nodes_by_depth
    return [
        Call(x.operation, x.arguments.args, x.arguments.kwargs, x.input_tensors, x.outputs)
        for depth in sorted(depths, reverse=True)
        for x in depths[depth]
        if not x.is_input
    ]


def replay(
    model: keras.Model,
    values: Sequence[T],
    step: Callable[[Call, Callable[[keras.KerasTensor], T]], Sequence[T]],
    enter: Callable[[T, keras.KerasTensor], T] = lambda value, _: value,
) -> list[T]:
    """Carry a value for each input through the graph of `model`, and of the models inside it.

    `step(call, value_of)` gives the values of a call's outputs. `enter` adapts a value to an input.
    """
    known = {id(x): enter(value, x) for x, value in zip(model.inputs, values, strict=True)}
    for call in calls_of(model):
        inner, given = call.operation, keras.tree.flatten(call.args)
        bare = all(x is None for x in keras.tree.flatten(call.kwargs))
        if bare and is_plain_graph(inner) and in_order(inner, call.args):
            results: Sequence[T] = replay(inner, [known[id(x)] for x in given], step, enter)
        else:
            results = step(call, lambda x: known[id(x)])
        known.update(zip(map(id, call.outputs), results, strict=False))
    return [known[id(y)] for y in model.outputs]


def in_order(model: keras.Model, args: Sequence[Any]) -> bool:
    """Whether the positional `args` of a call flatten to one tensor for each of `model.inputs`."""
    if len(args) != 1 or len(keras.tree.flatten(args)) != len(model.inputs):
        return False
    by_name = not isinstance(model, keras.Sequential) and isinstance(model.input, dict)
    return isinstance(args[0], dict) == by_name


def outermost(layer: keras.Layer) -> keras.Layer:
    """The layer or model whose call has led to that of `layer`. Ask before that one begins."""
    found = layer._get_call_context().entry_layer
    layer._maybe_reset_call_context()  # asking starts a context if there is none
    return found


def only_finds_shapes() -> bool:
    """Whether Keras is tracing a `call` to build its layer. It swallows any error of that trace."""
    if tf.executing_eagerly():
        return False
    return getattr(tf.compat.v1.get_default_graph(), "name", "").startswith("scratch_graph")
