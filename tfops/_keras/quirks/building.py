"""Building a wrapped layer, and finding the shapes that it was built for.

A layer with no `build` builds its sublayers only when it is called. Its build config holds its
shapes, under `input_shape` for one argument and in `shapes_dict` for several.
"""

from typing import Any

import keras
import tensorflow as tf

from tfops._keras.quirks.sublayers import walk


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
