"""Walking the layers inside a layer, which Keras lists in public only for models.

SpectralNorm saves its vectors in this order, so it is part of the saved format: a model's `layers`;
the order of `_ORDER` for Keras's composite layers; and for any other layer, the order in which its
sublayers were assigned, which Keras records in the first of its attributes that holds any.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

_ATTENTION = ("query", "key", "gate", "value", "attention_output")
# For each class, a sublayer's place.
_ORDER: dict[type, Callable[[Any, keras.Layer], int]] = {
    keras.layers.Bidirectional: lambda layer, x: _place(
        x, (layer.forward_layer, layer.backward_layer)
    ),
    keras.layers.MultiHeadAttention: lambda _, x: _place(x.name, _ATTENTION),
    keras.layers.GroupQueryAttention: lambda _, x: _place(x.name, _ATTENTION),
}
_LIBRARIES = ("builtins", "keras", "tensorflow")
_HARMLESS = {"__init__", "__dir__", "__setattr__", "get_config", "from_config"}


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        return layer.layers
    found = list({id(x): x for x in held_by(layer) if isinstance(x, keras.Layer)}.values())
    # Exact classes only: a subclass may have put its own sublayers in between.
    if place := _ORDER.get(type(layer)):
        found.sort(key=lambda x: place(layer, x))
    return found


def held_by(layer: keras.Layer) -> list[Any]:
    """The values of the layer's attributes, and the items of any that are lists or dicts."""
    return _flattened(list(vars(layer).values()))


def _flattened(value: Any) -> list[Any]:
    try:
        return keras.tree.flatten(value)
    except TypeError:  # Keras sorts a dict's keys, and some can't be sorted
        items = value.values() if isinstance(value, Mapping) else value
        return [leaf for item in items for leaf in _flattened(item)]


def _place(item: Any, order: tuple[Any, ...]) -> int:
    return order.index(item) if item in order else len(order)


def walk(layer: keras.Layer) -> Iterator[tuple[tuple[str, ...], keras.Layer]]:
    """`layer` and all below it, each once, with the names on the way."""
    seen: set[int] = set()
    pending: list[tuple[tuple[str, ...], keras.Layer]] = [((), layer)]
    while pending:
        path, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            pending += [((*path, x.name), x) for x in reversed(sublayers(layer))]


def named_layers(model: keras.Layer, argument: str, value: Any) -> list[keras.Layer]:
    """The layers inside `model` that the user's `argument` lists, by name or by class."""
    listed = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(x, str | type) for x in listed):
        raise TypeError(f"`{argument}` must hold layer names and classes. Received: {value!r}")
    layers = [layer for _, layer in walk(model)]
    names = {x for x in listed if isinstance(x, str)}
    classes = tuple(x for x in listed if isinstance(x, type))
    if unknown := sorted(names - {layer.name for layer in layers}):
        raise ValueError(f"`{argument}` must name layers of the model. Received: {unknown}")
    return [x for x in layers[1:] if x.name in names or isinstance(x, classes)]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    below = {id(weight) for sublayer in sublayers(layer) for weight in sublayer.weights}
    return [weight for weight in layer.weights if id(weight) not in below]


def is_graph(layer: Any) -> bool:
    """Whether `layer` is a built Sequential or a Functional model, whose class isn't public."""
    if isinstance(layer, keras.Sequential):
        return layer.built and hasattr(layer, "inputs")
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def own_methods(model: keras.Model) -> list[str]:
    """Those of Keras's methods that a subclass, or the model itself, has replaced."""
    classes = [x for x in type(model).__mro__ if x.__module__.split(".")[0] not in _LIBRARIES]
    names = {name for x in classes for name, value in vars(x).items() if callable(value)}
    given = {name: vars(model).get(name) for name in ("call", "train_step", "test_step")}
    names |= {name for name, x in given.items() if x and not hasattr(x, "set_by_jit")}
    return sorted(name for name in names - _HARMLESS if hasattr(keras.Model, name))


def is_plain_graph(layer: Any) -> bool:
    """Whether `layer` is a Sequential or Functional model that does nothing but run its graph."""
    return is_graph(layer) and not own_methods(layer)


# Building a wrapped layer, and finding the shapes that it was built for.
#
# A layer with no `build` builds its sublayers only when it is called. Its build config holds its
# shapes, under `input_shape` for one argument and in `shapes_dict` for several.


def fully_built(layer: keras.Layer) -> bool:
    return all(x.built for _, x in walk(layer))


def build_by_call(layer: keras.Layer, *shapes: Any) -> None:
    """Build what is left of `layer`."""

    def placeholder(shape: Any) -> keras.KerasTensor:
        return keras.KerasTensor(shape, layer.input_dtype)

    if not fully_built(layer):
        layer(*(keras.tree.map_shape_structure(placeholder, shape) for shape in shapes))


def built_shape(layer: keras.Layer) -> Any:
    """The shape, or nest of shapes, of the one argument that `layer` was built on, or None."""
    return (layer.get_build_config() or {}).get("input_shape")


def finish_building(layer: keras.Layer) -> None:
    """Build the sublayers that the default `build` left, from the shapes that it recorded."""
    if type(layer).build is keras.Layer.build:
        config = layer.get_build_config() or {}
        build_by_call(layer, *config.get("shapes_dict", config).values())


def weights_have_values() -> bool:
    """Whether an initializer can read the weights that were added before its own.

    Keras may put off creating weights. It then runs their initializers eagerly, in order.
    """
    return tf.executing_eagerly()
