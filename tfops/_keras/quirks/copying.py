"""Copying a model's graph and a layer's state, where `clone_model` and `set_weights` lose some."""

from collections.abc import Callable
from typing import Any

import keras

from tfops._keras.quirks.sublayers import own_weights

Convert = Callable[[keras.Layer], keras.Layer]
_LIBRARIES = ("builtins", "keras", "tensorflow")
_HARMLESS = {"__init__", "__dir__", "__setattr__", "get_config", "from_config"}


def is_graph(layer: Any) -> bool:
    """Whether `layer` is a built Sequential or a Functional model, whose class isn't public."""
    if isinstance(layer, keras.Sequential):
        return layer.built and hasattr(layer, "inputs")
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def own_methods(model: keras.Model) -> list[str]:
    """Those of Keras's methods that a subclass, or the model itself, has replaced."""
    classes = [x for x in type(model).__mro__ if x.__module__.split(".")[0] not in _LIBRARIES]
    names = {name for x in classes for name, value in vars(x).items() if callable(value)}
    names |= {name for name in ("call", "train_step", "test_step") if name in vars(model)}
    return sorted(name for name in names - _HARMLESS if hasattr(keras.Model, name))


def is_plain_graph(layer: Any) -> bool:
    """Whether `layer` is a Sequential or Functional model that does nothing but run its graph."""
    return is_graph(layer) and not own_methods(layer)


def rebuild(model: keras.Model, convert: Convert, done: dict[int, Any]) -> keras.Model:
    """The graph of `model`, and of the models in it, over converted layers."""

    def visit(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # an op such as `x + y`
            return type(layer).from_config(layer.get_config())
        if id(layer) not in done:
            plain = is_plain_graph(layer)
            done[id(layer)] = rebuild(layer, convert, done) if plain else convert(layer)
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


def paired_weights(layer: keras.Layer, copy: keras.Layer) -> list[tuple[Any, Any]]:
    """By name, since freezing a weight, as LoRA does, can change the order."""
    return list(zip(*(sorted(own_weights(x), key=_stem) for x in (layer, copy)), strict=True))


def copy_state(layer: keras.Layer, copy: keras.Layer, replaced: dict[int, Any]) -> None:
    """Copy what `layer` itself holds. `replaced` has other values for some weights, by their id."""
    for weight, copied in paired_weights(layer, copy):
        copied.assign(replaced.get(id(weight), weight))
        copied.trainable = weight.trainable
    if isinstance(copy, keras.layers.Normalization):
        copy.finalize_state()  # it computes with copies of its weights
    if hasattr(layer, "set_vocabulary") and layer.vocabulary_size() != copy.vocabulary_size():
        copy.set_vocabulary(layer.get_vocabulary())


def _stem(weight: keras.Variable) -> str:
    """The name without the counter that Keras gives unnamed weights."""
    return weight.name.rstrip("0123456789").rstrip("_")
