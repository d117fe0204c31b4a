"""Keeping the gradient of a Dense layer's bias right in bfloat16.

Keras adds a bias with an op whose gradient, on a CPU, sums in bfloat16. Over the many steps of a
batch that sum stalls, at 256 times one term. So there the layer's arithmetic is done here.
"""

from typing import Any

import keras
import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import with_shape
from tfops._core.sums import add_bias
from tfops._keras.private import Call, mask_of, with_mask
from tfops._keras.stepwise import can_take_apart, layer_by_layer
from tfops._keras.sublayers import walk


def call_on_steps(layer: keras.Layer, inputs: Any, passed: dict[str, Any]) -> Any:
    """`layer(inputs, **passed)`."""
    if not design(layer):
        return layer(inputs, **passed)
    if _at_risk(layer):
        return _dense(layer, inputs)
    if not can_take_apart(layer, inputs):
        return layer(inputs, **passed)

    def one(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        if _at_risk(call.operation):
            return _dense(call.operation, keras.tree.flatten((args, kwargs.get("inputs")))[0])
        return call.operation(*args, **kwargs)

    return layer_by_layer(layer, inputs, one)


def design(layer: keras.Layer) -> bool:
    """Whether tfops must add a bias itself. XLA sums in float32 already, and a GPU may be idle."""
    return not mode.current().inside_xla and any(_at_risk(x) for _, x in walk(layer))


def _at_risk(layer: Any) -> bool:
    if type(layer) is not keras.layers.Dense or layer.compute_dtype != "bfloat16":
        return False
    return layer.use_bias and not (layer.quantization_mode or layer.activity_regularizer)


def _dense(layer: keras.layers.Dense, x: tf.Tensor) -> tf.Tensor:
    given = (x, layer.kernel, layer.bias)
    values, kernel, bias = (tf.cast(tf.convert_to_tensor(y), tf.bfloat16) for y in given)
    product = tf.matmul(values, kernel)
    y = tf.reshape(add_bias(tf.reshape(product, [-1, layer.units]), bias), tf.shape(product))
    y = layer.activation(with_shape(y, product.shape))
    return y if mask_of(x) is None else with_mask(y, mask_of(x))
