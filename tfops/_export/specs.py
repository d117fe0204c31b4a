"""Working out what a model takes as its input."""

from typing import Any

import keras
import tensorflow as tf

from tfops._keras.padding_values import padding_values
from tfops._keras.shapes import last_open_axis
from tfops._keras.sources import makes_mask
from tfops._keras.stored import refuse
from tfops._keras.sublayers import built_shape, walk


def input_specs(model: keras.Model) -> tuple[Any, list[str] | None]:
    if hasattr(model, "inputs"):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        specs = keras.tree.map_structure(lambda x: _spec(x.shape, x.dtype, x.ragged), inputs)
        return specs, [x.name for x in tf.nest.flatten(inputs)]
    shapes = built_shape(model)
    if shapes is None:
        raise ValueError(
            "`input_signature` must be given for a model that hasn't recorded the shape of its one "
            f"input argument. Received: None for the model `{model.name}`"
        )

    def guess(shape: Any) -> Any:
        dtype = "int32" if len(shape) > 1 and shape[-1] is None else model.variable_dtype
        return _spec(shape, dtype, ragged=last_open_axis(shape) > 0)

    return keras.tree.map_shape_structure(guess, shapes), None


def _spec(shape: Any, dtype: str, ragged: bool) -> Any:
    shape = (None, *shape[1:])
    if ragged:
        return tf.RaggedTensorSpec(shape, dtype, ragged_rank=max(last_open_axis(shape), 1))
    return tf.TensorSpec(shape, dtype)


def as_last_called(model: keras.Model, specs: Any, unmasked: list[Any]) -> Any:
    """Ragged `specs`, if the `unmasked` layers have had ragged rows. Otherwise None.

    A clone, or a Sequential model with no `keras.Input`, declares a dense input all the same.
    """
    flat = tf.nest.flatten(specs)
    if not unmasked or any(isinstance(x, tf.RaggedTensorSpec) for x in flat):
        return None
    rule = (
        "`input_signature` must say which inputs are ragged, with `tf.RaggedTensorSpec`s, or keep "
        "them dense with `tf.TensorSpec`s. Received: None for a model whose inputs look dense, "
        f"though `{unmasked[0].name}` has no mask and may be meant for ragged rows"
    )
    if not any(layer._had_ragged_rows for layer in unmasked):
        if unmasked[0]._format == 1:  # which didn't record that
            refuse(unmasked[0], rule)
        return None
    if sum(last_open_axis(x.shape) > 0 for x in flat) > 1:
        raise ValueError(rule)
    takes_ids = isinstance(model, keras.Sequential) and hasattr(model.layers[0], "embeddings")

    def ragged(x: tf.TensorSpec) -> Any:
        dtype = "int32" if takes_ids and x.dtype.is_floating else x.dtype
        return _spec(x.shape, dtype, ragged=True) if last_open_axis(x.shape) else x

    return tf.nest.map_structure(ragged, specs)


def fills(model: keras.Model, specs: Any) -> list[Any]:
    """For each dense input of any length in a model with masks, its padding. None for the rest."""
    flat, values = tf.nest.flatten(specs), padding_values(model, tf.nest.flatten(specs))
    masked = any(makes_mask(x) and not hasattr(x, "_reads_rows") for _, x in walk(model))

    def varies(x: Any) -> bool:
        return isinstance(x, tf.TensorSpec) and (x.shape.rank or 0) > 1 and x.shape[1] is None

    return [value if masked and varies(x) else None for x, value in zip(flat, values, strict=True)]
