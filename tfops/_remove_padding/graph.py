"""Making the calls of a model again, on ragged rows."""

from typing import Any

import keras

from tfops._keras.private import Call, calls_of, functional
from tfops._keras.sources import MASK_KEYWORDS
from tfops._keras.sublayers import is_plain_graph
from tfops._remove_padding import operators, rules
from tfops._remove_padding.port import Port, Use, refuse
from tfops._remove_padding.survey import given_to_model, is_filled_in


def converted(model: keras.Model, ragged: list[bool], port: Port) -> tuple[keras.Model, list[bool]]:
    """The copy of `model` with those inputs `ragged`, and whether each output has steps."""
    inputs = [_input(*pair) for pair in zip(model.inputs, ragged, strict=True)]
    known = dict(zip(map(id, model.inputs), inputs, strict=True))
    steps = {id(x) for x in inputs if x.ragged}
    for call in _needed(model):
        args, kwargs = call.filled(lambda x: known[id(x)])
        shapes = {id(known[id(x)]): x.shape for x in call.inputs}
        use = Use(call.operation, args, kwargs, call.outputs, shapes, steps & shapes.keys())
        if is_plain_graph(call.operation):
            outputs, have_steps = _inner_model(
                use, [known[id(x)] for x in given_to_model(call)], port
            )
        else:
            outputs = keras.tree.flatten(_operation(use, port))
            may = bool(use.ragged) or rules.makes_steps(call.operation)
            have_steps = [may and y.shape[1:2] == (None,) for y in outputs]
        steps.update(id(y) for y, has in zip(outputs, have_steps, strict=True) if has)
        known.update(zip(map(id, call.outputs), outputs, strict=True))
    port.met_steps |= bool(steps)
    ends = functional(model).input, functional(model).output
    result = keras.Model(*keras.tree.map_structure(lambda x: known[id(x)], ends), name=model.name)
    if isinstance(model, keras.Sequential) and (chain := _chain(result)):
        result = keras.Sequential([_input(model.inputs[0], ragged[0]), *chain], name=model.name)
    result.dtype_policy = model.dtype_policy
    if not model.trainable:
        result.trainable = False
    return result, [id(known[id(y)]) in steps for y in model.outputs]


def _input(x: keras.KerasTensor, ragged: bool) -> keras.KerasTensor:
    if ragged and None in x.shape[2:] and not x.ragged:
        raise ValueError(
            "An input that becomes ragged must have a fixed shape after axis 1. "
            f"Received: `{x.name}`, of shape {x.shape}"
        )
    shape = (x.shape[0], None, *x.shape[2:]) if ragged else x.shape
    return keras.Input(
        batch_shape=shape, dtype=x.dtype, sparse=x.sparse, ragged=ragged, name=x.name
    )


def _needed(model: keras.Model) -> list[Call]:
    """The calls that lead to the outputs, once the masks that Keras has filled in are left out."""
    wanted, found = set(map(id, model.outputs)), []
    for call in reversed(calls_of(model)):
        if not wanted.isdisjoint(map(id, call.outputs)):
            kwargs = {
                name: x
                for name, x in call.kwargs.items()
                if name not in MASK_KEYWORDS or not is_filled_in(x, call)
            }
            given = keras.tree.flatten((call.args, kwargs))
            inputs = [x for x in given if isinstance(x, keras.KerasTensor)]
            wanted.update(map(id, inputs))
            found.append(call._replace(kwargs=kwargs, inputs=inputs))
    return found[::-1]


def _inner_model(use: Use, given: list[Any], port: Port) -> tuple[list[Any], list[bool]]:
    model, ragged = use.operation, [id(x) in use.ragged for x in given]
    if any(ragged) and (model.activity_regularizer is not None or "mask" in use.options):
        refuse(model, "Give its mask, or its activity regularizer, to the layers inside it.")

    port.must_agree(model, changed=tuple(ragged))

    def make() -> tuple[keras.Model, list[bool]]:
        copy, have_steps = converted(model, ragged, port)
        copy.name, copy.activity_regularizer = port.name(model), model.activity_regularizer
        return copy, have_steps

    copy, have_steps = port.once((id(model), *ragged), make)
    return keras.tree.flatten(copy(*use.args, **use.kwargs)), have_steps


def _operation(use: Use, port: Port) -> Any:
    operation = use.operation
    if use.ragged or rules.makes_steps(operation):
        port.counts_places |= bool(use.ragged) and rules.counts_places(operation)
        return (rules if isinstance(operation, keras.Layer) else operators).convert(use, port)
    outputs = port.unchanged(operation)(*use.args, **use.kwargs)
    if isinstance(operation, keras.layers.RepeatVector):
        port.repeats[id(outputs)] = use.x
    return outputs


def _chain(model: keras.Model) -> list[keras.Layer]:
    """The layers of `model`, if it only calls each on the result of the one before."""
    calls = _needed(model)
    plain = all(isinstance(x.operation, keras.Layer) and len(x.inputs) == 1 for x in calls)
    return [x.operation for x in calls] if plain and len(calls[-1].outputs) == 1 else []
