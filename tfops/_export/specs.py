"""Working out what a model takes as its input."""

from typing import Any

import keras
import tensorflow as tf

from tfops._keras.quirks.building import built_shape
from tfops._keras.shapes import last_open_axis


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
