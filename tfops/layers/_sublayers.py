"""Walking and building the layers inside a layer."""

from collections.abc import Iterator
from typing import Any

import keras


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        return layer.layers
    held = keras.tree.flatten(list(vars(layer).values()))
    return list({id(x): x for x in held if isinstance(x, keras.Layer)}.values())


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


def fully_built(layer: keras.Layer) -> bool:
    return all(x.built for _, x in walk(layer))


def build_by_call(layer: keras.Layer, *shapes: Any) -> None:
    """Build what is left of `layer`. One with no `build` builds its sublayers only when called."""

    def placeholder(shape: Any) -> keras.KerasTensor:
        return keras.KerasTensor(shape, layer.input_dtype)

    if not fully_built(layer):
        layer(*(keras.tree.map_shape_structure(placeholder, shape) for shape in shapes))
