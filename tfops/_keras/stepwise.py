"""Which of a user's layers, losses and metrics are known to treat each step alone.

Only those may be shown filler unwatched. Any other could mix it with the real steps.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfops._core.indexing import aligned
from tfops._core.room import handed_out, vouched
from tfops._keras.private import (
    Call,
    in_order,
    mask_of,
    replay,
    takes_training,
    with_logits,
    with_mask,
)
from tfops._keras.sublayers import is_graph, is_plain_graph, walk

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


def call_with_filler(layer: Any, x: Any, real: tf.Tensor, training: Any) -> Any:
    """Call a layer on flat values, of which only some are `real` steps.

    Each batch norm in it is handed the mask directly, since on its way through a model many layers
    would drop one. A layer that isn't known to treat steps alone is left for `tfops.jit` to watch.
    """
    passed = {"training": training} if training is not None and takes_training(layer) else {}
    is_norm = type(layer) is layers.BatchNormalization and layer.activity_regularizer is None
    if is_norm or treats_steps_alone(layer):
        x = keras.tree.map_structure(lambda y: _changed(vouched, y, real), x)
        if not is_norm:
            return keras.tree.map_structure(
                lambda y: _changed(handed_out, y, real), layer(x, **passed)
            )
        mask = tf.broadcast_to(aligned(real, x.shape.rank - 1), tf.shape(x)[:-1])
        y = tf.identity(layer(x, mask=mask if mask_of(x) is None else mask & mask_of(x), **passed))
        return _changed(handed_out, y if mask_of(x) is None else with_mask(y, mask_of(x)), real)
    # An embedding's filler comes unguarded, and must get no gradient from the layer.
    x = keras.tree.map_structure(
        lambda y: _changed(handed_out, _changed(vouched, y, real), real), x
    )
    if type(layer) is keras.Sequential and not is_graph(layer) and not layer.activity_regularizer:
        for inner in layer.layers:
            x = call_with_filler(inner, x, real, training)
        return x

    def one(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        operation = call.operation
        if not isinstance(operation, keras.Layer):
            return operation(*args, **kwargs)
        own = kwargs.get("training")
        if len(args) == 1 and all(kwargs[key] is None for key in kwargs.keys() - {"training"}):
            return call_with_filler(operation, args[0], real, training if own is None else own)
        return operation(*args, **kwargs)

    return layer_by_layer(layer, x, one) if can_take_apart(layer, x) else layer(x, **passed)


def _changed(change: Callable[..., tf.Tensor], x: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """`x` with other filler, and with its logits and its mask."""
    y = with_logits(lambda z: change(z, real), x)
    return y if mask_of(x) is None else with_mask(y, change(mask_of(x), real))


def can_take_apart(layer: keras.Layer, inputs: Any) -> bool:
    """Whether `layer` does nothing with `inputs` but run a graph that has one output."""
    bare = is_plain_graph(layer) and layer.activity_regularizer is None
    return bare and in_order(layer, [inputs]) and len(layer.outputs) == 1


def layer_by_layer(model: keras.Model, inputs: Any, make_call: Callable[..., Any]) -> Any:
    """Run the graph of `model`, with `make_call(call, args, kwargs)` for each of its calls."""

    def step(call: Call, value_of: Callable[[Any], Any]) -> list[Any]:
        return keras.tree.flatten(make_call(call, *call.filled(value_of)))

    def enter(x: Any, declared: keras.KerasTensor) -> Any:
        return x if x.dtype == declared.dtype else tf.cast(x, declared.dtype)  # as the model would

    return replay(model, keras.tree.flatten(inputs), step, enter)[0]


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
