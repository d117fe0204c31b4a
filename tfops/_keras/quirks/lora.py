"""Where LoRA keeps its factors: in attributes named after the weight that they update.

A layer's `kernel` property holds the whole sum, but rounded to the compute dtype, in which a small
weight vanishes.
"""

import keras
import tensorflow as tf


def is_factor(layer: keras.Layer, weight: keras.Variable) -> bool:
    return any(weight is x for other in layer.weights for x in factors(layer, other))


def factors(layer: keras.Layer, weight: keras.Variable) -> list[keras.Variable]:
    """The two factors of the update to `weight`, or none."""
    names = [f"lora_{weight.name}_{factor}" for factor in "ab"]
    return [getattr(layer, name) for name in names if hasattr(layer, name)]


def with_update(layer: keras.Layer, weight: keras.Variable) -> tf.Tensor:
    value = tf.convert_to_tensor(weight)
    if pair := factors(layer, weight):
        scale = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
        a, b = (tf.cast(tf.convert_to_tensor(factor), value.dtype) for factor in pair)
        value += scale * tf.matmul(a, b)
    return value
