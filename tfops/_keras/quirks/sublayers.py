"""Walking the layers inside a layer, which Keras lists in public only for models.

SpectralNorm saves its vectors in this order, so it is part of the saved format: a model's `layers`;
the order of `_ORDER` for Keras's composite layers; and for any other layer, the order in which its
sublayers were assigned, which Keras records in the first of its attributes that holds any.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

_ATTENTION = ("query", "key", "gate", "value", "attention_output")
# For each class, a sublayer's place.
_ORDER: dict[type, Callable[[Any, keras.Layer], int]] = {
    keras.layers.Bidirectional: lambda layer, x: _place(
        x, (layer.forward_layer, layer.backward_layer)
    ),
    keras.layers.MultiHeadAttention: lambda _, x: _place(x.name, _ATTENTION),
    keras.layers.GroupQueryAttention: lambda _, x: _place(x.name, _ATTENTION),
}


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


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    below = {id(weight) for sublayer in sublayers(layer) for weight in sublayer.weights}
    return [weight for weight in layer.weights if id(weight) not in below]
