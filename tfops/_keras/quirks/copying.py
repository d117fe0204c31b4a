"""Copying a model's graph and a layer's state, where `clone_model` and `set_weights` lose some."""

from collections.abc import Callable
from typing import Any

import keras

from tfops._keras.quirks.sublayers import own_weights

Convert = Callable[[keras.Layer], keras.Layer]


def is_graph(layer: Any) -> bool:
    """Whether `layer` is a built Sequential or a Functional model, whose class isn't public."""
    if isinstance(layer, keras.Sequential):
        return layer.built and hasattr(layer, "inputs")
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def first_call(operation: keras.Operation) -> tuple[list[Any], list[Any]]:
    """Its symbolic inputs and outputs. A model's own `input` and `output` are those inside it."""
    ends = (keras.Operation.input, keras.Operation.output)
    inputs, outputs = (keras.tree.flatten(end.fget(operation)) for end in ends)
    return inputs, outputs


def rebuild(model: keras.Model, convert: Convert, done: dict[int, Any]) -> keras.Model:
    """The graph of `model`, and of the models in it, over converted layers."""

    def visit(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # an op such as `x + y`
            return type(layer).from_config(layer.get_config())
        if id(layer) not in done:
            done[id(layer)] = rebuild(layer, convert, done) if is_graph(layer) else convert(layer)
        return done[id(layer)]

    def new_input(x: keras.KerasTensor) -> keras.KerasTensor:  # `clone_model` forgets `ragged`
        options = {"dtype": x.dtype, "sparse": x.sparse, "ragged": x.ragged, "name": x.name}
        return keras.Input(batch_shape=x.shape, **options)

    if isinstance(model, keras.Sequential):
        layers = [new_input(model.inputs[0]), *map(visit, model.layers)]
        return keras.Sequential(layers, name=model.name, trainable=model.trainable)
    # A bare model of the same graph, so that `clone_model` has nothing to compile.
    graph = keras.Model(model.input, model.output, name=model.name)
    inputs = keras.tree.map_structure(new_input, model.input)
    return keras.models.clone_model(graph, input_tensors=inputs, clone_function=visit)


def in_place_of(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The serialized layer `new`, with the name of `old` and its place in any model's graph."""
    place: dict[str, Any] = {key: old[key] for key in ("name", "inbound_nodes") if key in old}
    return {**new, **place, "config": {**new["config"], "name": old["config"]["name"]}}


def copy_state(layer: keras.Layer, copy: keras.Layer, replaced: dict[int, Any]) -> None:
    """Copy what `layer` itself holds. `replaced` has other values for some weights, by their id."""
    # By name, since freezing a weight, as LoRA does, can change the order.
    old, new = (sorted(own_weights(x), key=_stem) for x in (layer, copy))
    for weight, copied in zip(old, new, strict=True):
        copied.assign(replaced.get(id(weight), weight))
        copied.trainable = weight.trainable
    if isinstance(copy, keras.layers.Normalization):
        copy.finalize_state()  # it computes with copies of its weights
    if hasattr(layer, "set_vocabulary") and layer.vocabulary_size() != copy.vocabulary_size():
        copy.set_vocabulary(layer.get_vocabulary())


def _stem(weight: keras.Variable) -> str:
    """The name without the counter that Keras gives unnamed weights."""
    return weight.name.rstrip("0123456789").rstrip("_")
