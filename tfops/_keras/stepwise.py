"""Which of a user's layers, losses and metrics are known to treat each step alone.

Only those may be shown the slots of a spare row. Any other could mix them with the real steps.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfops._core.indexing import aligned
from tfops._keras.private import takes_training
from tfops._keras.sublayers import is_graph, walk

_ALONE = {
    *(layers.Dense, layers.EinsumDense, layers.Embedding, layers.Identity, layers.InputLayer),
    *(layers.Activation, layers.ELU, layers.LeakyReLU, layers.PReLU, layers.ReLU, layers.Softmax),
    *(layers.AlphaDropout, layers.Dropout, layers.GaussianDropout, layers.GaussianNoise),
    *(layers.GroupNormalization, layers.LayerNormalization, layers.UnitNormalization),
    *(layers.Normalization, layers.Rescaling, layers.RMSNormalization),
    *(layers.Add, layers.Average, layers.Concatenate, layers.Dot, layers.Maximum),
    *(layers.Minimum, layers.Multiply, layers.Subtract),
    *(layers.Flatten, layers.Permute, layers.Reshape, keras.Sequential),
    *(layers.Conv1D, layers.DepthwiseConv1D, layers.MaxPooling1D, layers.AveragePooling1D),
    *(layers.Conv2D, layers.DepthwiseConv2D, layers.MaxPooling2D, layers.AveragePooling2D),
    *(layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D),
    *(layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D),
}
_OPERATORS = {"Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Negative"}  # as in `x + y`
# Keras's losses and metrics that look across the samples, or wrap a function that may.
_ACROSS = {
    "circle",
    "ctc",
    "dice",
    "tversky",
    "r2score",
    "meanmetricwrapper",
    "lossfunctionwrapper",
}


def treats_steps_alone(layer: keras.Layer) -> bool:
    return all(_alone_itself(x) for _, x in walk(layer))


def _alone_itself(layer: keras.Layer) -> bool:
    if layer.activity_regularizer is not None:
        return False
    if getattr(layer, "_treats_samples_alone", False):
        return True
    if type(layer) in _ALONE:
        axes = keras.tree.flatten(getattr(layer, "axis", ()))
        activation = getattr(layer, "activation", keras.activations.linear)
        return all(x == -1 or (x or 0) > 0 for x in axes) and activates_steps_alone(activation)
    return (
        is_from_keras(layer)
        and is_graph(layer)
        and all(
            isinstance(x, keras.Layer) or (is_from_keras(x) and type(x).__name__ in _OPERATORS)
            for x in layer.operations
        )
    )


def activates_steps_alone(activation: Any) -> bool:
    """For a layer, or a function: one of Keras's activations, or TensorFlow's of the same name."""
    if isinstance(activation, keras.Layer):
        return treats_steps_alone(activation)
    name = getattr(activation, "__name__", "")
    own = getattr(keras.activations, name, None)
    return own is not None and (activation is own or activation is getattr(tf.nn, name, None))


def takes_step_mask(layer: keras.Layer) -> bool:
    """Whether all that mixes the steps is batch norm, by itself or in Sequential models."""
    if layer.activity_regularizer is not None:
        return False
    if type(layer) is keras.Sequential:
        return all(map(takes_step_mask, layer.layers))
    if type(layer) is layers.BatchNormalization:
        return not layer.synchronized
    return treats_steps_alone(layer)


def call_with_step_mask(layer: keras.Layer, x: Any, real: tf.Tensor, training: Any) -> Any:
    """Call a layer that `takes_step_mask`, so that its batch norms see the `real` steps alone.

    Each is handed the mask directly. On its way through a model, many layers would drop it.
    """
    if type(layer) is keras.Sequential:
        if is_graph(layer):
            x = tf.cast(x, layer.inputs[0].dtype) if tf.is_tensor(x) else x  # as the model would
        for inner in layer.layers:
            x = call_with_step_mask(inner, x, real, training)
        return x
    passed = {"training": training} if training is not None and takes_training(layer) else {}
    if type(layer) is not layers.BatchNormalization:
        return layer(x, **passed)
    mask = tf.broadcast_to(aligned(real, x.shape.rank - 1), tf.shape(x)[:-1])
    return tf.identity(layer(x, mask=mask, **passed))  # a copy has no mask for the next layer


def ignores_zeros(regularizer: Any) -> bool:
    kinds = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)
    return regularizer is None or type(regularizer) in kinds


def scores_steps_alone(scorer: Any) -> bool:
    """For a loss or a metric, or a function that is one."""
    name = getattr(scorer, "__name__", type(scorer).__name__).lower()
    if not is_from_keras(scorer) or name in _ACROSS:
        return False
    axis = scorer.get_config().get("axis", -1) if hasattr(scorer, "get_config") else -1
    return axis in (-1, 1)  # a step's own features


def is_from_keras(x: Any) -> bool:
    return getattr(x, "__module__", "").split(".")[0] == "keras"
