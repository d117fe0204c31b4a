"""With filler, a masked batch gives the results that it gives without.

These tests run op by op, where every index is checked. `test_compiling.py` compiles.
"""

import inspect
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

import tfops
from tests.helpers import as_under_xla, assert_close, normal
from tfops import layers as L
from tfops._core import mode
from tfops._keras.private import with_mask

pytestmark = pytest.mark.usefixtures("op_by_op")
HOLES = [[1, 0, 1, 1, 0, 1, 1], [0] * 7, [1] * 7, [0, 0, 0, 1, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0]]
MASKS = [np.array(HOLES, bool), np.ones((2, 7), bool), np.zeros((2, 7), bool)]
EMPTY = [np.zeros((2, 0), bool), np.zeros((0, 7), bool)]


def scaled():
    """NaN for a step of zeros."""
    x = keras.Input((4,))
    y = K.Dense(4, use_bias=False)(x)
    return keras.Model(x, y / (y * y))


def residual():
    x = keras.Input((4,))
    return keras.Model(x, x + K.Dense(4)(K.LayerNormalization()(x)))


def conv(*arguments, **options):
    return lambda: L.SequenceConv(*arguments, **options)


def per_step(*makers):
    return lambda: L.PerStep(keras.Sequential([make() for make in makers]))


LAYERS = {
    "conv": conv(3, 3, activation="gelu", activity_regularizer="l2"),
    "conv_strided": conv(9, 4, strides=3, activation="gelu"),
    "conv_narrowing": conv(1, 3, strides=2, padding="causal"),
    "conv_valid": conv(3, 2, padding="valid", dilation_rate=2, activation=K.PReLU()),
    "conv_growing": conv(3, 2, strides=2, padding=3, padding_trainable=True),
    "conv_padding": conv(3, 3, strides=2, context_start=-2, padding_trainable=True),
    "depthwise": conv(4, 3, strides=2, groups=4),
    "conv_pool": lambda: L.SequenceConvPool(3, 2, strides=2, activation="gelu", pad_value=2.0),
    "transpose": lambda: L.SequenceConvTranspose(3, 3, 2),
    "transpose_longer": lambda: L.SequenceConvTranspose(3, 6, 2, padding=1, output_padding=1),
    "transpose_shorter": lambda: L.SequenceConvTranspose(3, 2, 2, padding=2),
    "transpose_in_place": lambda: L.SequenceConvTranspose(3, 2),
    "transpose_cut": lambda: L.SequenceConvTranspose(3, 4, 3),
    "up": lambda: L.SequenceUpSampling(3),
    "up_cut": lambda: L.SequenceUpSampling(3),
    "pad": lambda: L.SequencePad((2, 1)),
    "group_norm": lambda: L.SequenceGroupNorm(2),
    "gather": L.SequenceGather,
    "state": conv(3, 3, padding="causal", return_state=True),
    "transpose_state": lambda: L.SequenceConvTranspose(
        3, 5, 2, padding="causal", return_state=True
    ),
    "spectral": lambda: L.SpectralNorm(L.SequenceConv(3, 2, strides=2)),
    "window_max": lambda: L.SequenceWindowPool(3, 2, "same"),
    "window_mean": lambda: L.SequenceWindowPool(3, 2, pool_type="mean"),
    **{x: lambda x=x: L.SequencePool(x, pad_value=1.0) for x in ("max", "sqrt", "last")},
    "top_k": lambda: L.SequenceTopK(2, pad_value=-1.0),
    "top_more": lambda: L.SequenceTopK(9),
    "softmax": L.SequenceSoftmax,
    "positions": L.SequencePositions,
    "expand": L.SequenceExpand,
    "reshape": lambda: L.RaggedReshape((2, 2)),
    "dense": lambda: L.PerStep(K.Dense(3, tf.nn.tanh)),
    "scaled": lambda: L.PerStep(scaled()),
    "inner_state": lambda: L.PerStep(L.SpectralNorm(K.Dense(3))),
    "residual": lambda: L.PerStep(residual()),
    "batch_norm": lambda: L.PerStep(K.BatchNormalization(momentum=0.5)),
    "batch_norm_inside": per_step(
        lambda: K.Dense(6),
        lambda: K.Reshape((3, 2)),  # which would drop a mask
        K.BatchNormalization,
        K.Softmax,  # which would misread one
        lambda: keras.Sequential([K.Flatten(), K.BatchNormalization()]),
    ),
    "attention": lambda: L.OnPadded(K.Attention(use_scale=True)),
    "backwards": lambda: L.OnPadded(K.SimpleRNN(2, return_sequences=True, go_backwards=True)),
    "last_state": lambda: L.OnPadded(K.SimpleRNN(2)),
}


# These have values to check, so XLA may run them only outside training.
CHECKING = ("transpose_cut", "up_cut", "gather")


def results(name, layer, mask):
    """The output with its mask, the gradients, any losses, and the state after a training call."""
    values = normal(*mask.shape, 4)
    x = tf.constant(values if name == "reshape" else np.where(mask[..., None], values, np.nan))
    per_row = tf.constant(normal(len(mask), 2))
    with tf.GradientTape() as tape:
        tape.watch([x, per_row])
        masked = with_mask(tf.identity(x), tf.constant(mask))
        inputs = {"expand": [per_row, masked], "attention": [masked, masked]}.get(name, masked)
        if name.endswith("_cut"):
            inputs = [L.SequenceWindowPool(1, 3)(masked), masked]
        if name == "gather":
            inputs = [masked, with_mask(L.SequencePositions()(masked) - 1, tf.constant(mask))]
        if name in ("state", "transpose_state"):
            y, state = layer(inputs, initial_state=tf.tile(per_row[:, :, None], [1, 1, 4]))
            y += tf.reduce_sum(state[:, :1] + 2 * state[:, 1:], 2, keepdims=True)
        else:
            y = layer(inputs, training=name not in CHECKING)
        loss = tf.reduce_sum(tf.sin(tf.cast(y, "float32") + 1)) + sum(layer.losses)
    sources = [x, per_row, *layer.trainable_variables]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    state = [x.numpy() for x in layer.non_trainable_variables if x.dtype == "float32"]
    return [y, getattr(y, "_keras_mask", 0), loss, *map(tf.convert_to_tensor, gradients), *state]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.filterwarnings("error:tfops is working on ragged or masked rows inside")
def test_a_layer_gives_the_same_with_filler(name, monkeypatch):
    monkeypatch.setattr(mode, "_warn_once", mode._warn_once.__wrapped__)
    layer = LAYERS[name]()
    results(name, layer, MASKS[0])
    assert layer.supports_jit == (name not in CHECKING)
    for weight in layer.trainable_weights:
        if "bias" not in weight.name:
            weight.assign(weight + 0.1 * normal(*weight.shape))
    weights = layer.get_weights()
    for mask in MASKS + EMPTY:
        both = []
        for room in (True, False):
            layer.set_weights(weights)
            with as_under_xla(room):
                both.append(results(name, layer, mask))
        for pair in zip(*both, strict=True):
            assert_close(*pair, 1e-4)


def built_in(module, base):
    """An instance of each of Keras's classes that scores samples."""
    needs = {"num_classes": 3, "target_class_ids": [0, 2]}
    needs |= dict.fromkeys(["recall", "precision", "sensitivity", "specificity"], 0.5)
    others = {"Loss", "Metric", "Mean", "Sum", "MeanMetricWrapper", "CTC"}
    for name, kind in vars(module).items():
        if inspect.isclass(kind) and issubclass(kind, base) and name not in others:
            wanted = inspect.signature(kind).parameters.items()
            options = {k: needs[k] for k, v in wanted if v.default is v.empty and k in needs}
            yield pytest.param(lambda kind=kind, options=options: kind(**options), id=name)


def scored(scorer, name, mask, weights):
    y_pred = tf.nn.softmax(normal(*mask.shape, 3))
    classes = np.random.default_rng(0).integers(0, 3, mask.shape)
    sparse = name.startswith("Sparse") or name in ("Circle", "CategoricalGeneralizedCrossEntropy")
    y_true = classes if sparse else np.eye(3, dtype="float32")[classes]
    if name in ("IoU", "MeanIoU"):
        y_true, y_pred = classes, tf.cast(tf.argmax(y_pred, -1), "float32")
    shape = {"step": mask.shape, "row": mask.shape[:1], "all": ()}.get(weights)
    weights = None if shape is None else tf.abs(normal(*shape))
    real = mask.reshape(mask.shape + (1,) * (y_pred.shape.rank - 2))
    with tf.GradientTape() as tape:
        tape.watch(y_pred)
        result = scorer(
            y_true, with_mask(tf.where(real, y_pred, np.nan), tf.constant(mask)), weights
        )
    return result, tape.gradient(result, y_pred, unconnected_gradients="zero")


def agree(make, name, masks, weights=(None, "step")):
    for mask in masks:
        for kind in weights:
            with as_under_xla(), mock.patch("tfops._core.packing.warn_if_compiled", None):
                found = scored(make(), name, mask, kind)
            for pair in zip(found, scored(make(), name, mask, kind), strict=True):
                assert_close(*pair)


@pytest.mark.parametrize("make", built_in(keras.losses, keras.Loss))
def test_each_of_keras_s_losses(make):
    name = type(make()).__name__
    weights = [None] if name in ("Dice", "Tversky") else [None, "step"]
    agree(lambda: tfops.PerStepLoss(make()), name, MASKS[:1], weights)


@pytest.mark.parametrize("make", built_in(keras.metrics, keras.Metric))
@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")
def test_each_of_keras_s_metrics(make):
    agree(lambda: tfops.PerStepMetric(make()), type(make()).__name__, MASKS[:1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_with_sample_weight", None])
@pytest.mark.parametrize("class_weight", [None, {1: 3}], ids=str)
def test_each_reduction_and_kind_of_weight(reduction, class_weight):
    def make():
        loss = keras.losses.CategoricalCrossentropy(reduction=reduction)
        return tfops.PerStepLoss(loss, class_weight=class_weight)

    agree(make, "", MASKS, [None, "step", "row", "all"])


def test_accuracy_with_each_kind_of_weight():
    agree(lambda: tfops.PerStepMetric("accuracy"), "", MASKS, [None, "step", "row", "all"])


def balanced(y_true, y_pred):
    """It has a value for each sample, yet each depends on all the labels."""
    return tf.reduce_sum(y_true * y_pred / tf.reduce_sum(y_true, 0), -1)


@pytest.mark.parametrize("wrapper", [tfops.PerStepLoss, tfops.PerStepMetric])
def test_a_function_of_your_own_sees_the_real_steps_alone(wrapper):
    agree(lambda: wrapper(balanced), "", MASKS[:1])


class Centre(keras.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0)


def centred():
    x = keras.Input((4,))
    return keras.Model(x, x - keras.ops.mean(x, 0))


def normalised():
    x = keras.Input((4,))
    return keras.Model(x, K.BatchNormalization()(x))


MIXING = {
    "own_layer": lambda: L.PerStep(Centre()),
    "own_op": lambda: L.PerStep(centred()),
    "axis": lambda: L.PerStep(K.Softmax(-2)),
    "function": lambda: L.PerStep(K.Activation(tf.nn.l2_normalize)),
    "function_of_conv": conv(4, 2, activation=lambda x: x - tf.reduce_mean(x, 0)),
    "functional_batch_norm": lambda: L.PerStep(normalised()),
    "activity": lambda: L.PerStep(K.Dense(2, activity_regularizer="l2")),
    "activation": conv(4, 2, activation=Centre()),
    "regularizer": conv(4, 2, activity_regularizer=lambda x: tf.reduce_sum(tf.cos(x))),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_layer_that_may_mix_steps_keeps_xla_off_and_sees_the_real_steps_alone(name):
    layer = MIXING[name]()
    expected = results(name, layer, MASKS[0])[:5]
    assert not layer.supports_jit
    with as_under_xla():
        for pair in zip(results(name, layer, MASKS[0]), expected, strict=False):
            assert_close(*pair)
