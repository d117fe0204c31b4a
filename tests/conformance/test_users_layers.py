"""Wrapping a layer, and calling the wrapper, leaves that layer as it was."""

import contextlib
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.conformance.layers import SAMPLES
from tests.helpers import assert_close, flat, normal, rows
from tfops._keras.sublayers import walk
from tfops.layers import OnPadded, PerStep, SequenceConv, ShuffleChannel, SpectralNorm

pytestmark = pytest.mark.usefixtures("op_by_op")

X = rows([3, 0, 2], 4)
IDS = np.array([[1, 2, 0, 0], [3, 1, 2, 4]])
# What Keras itself records in any layer that is called.
BOOKKEEPING = {"_inbound_nodes", "_outbound_nodes", "_called", "_losses", "_loss_ids"}


def holder_of(pretrained):
    """A model whose config doesn't hold its layer, so that a copy of it would share that."""

    class Holder(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.base = pretrained

        def call(self, x):
            return self.base(x)

    return Holder()


def stacked():
    return keras.Sequential([L.SimpleRNN(4, return_sequences=True), L.SimpleRNN(2)])


def under_remat(make):
    with keras.RematScope("full"):
        return make()


# The wrapper, its layer, and its input.
CASES = {
    "per_step": (PerStep, lambda: keras.Sequential([L.Dense(2), L.LayerNormalization()]), X),
    "on_padded": (OnPadded, lambda: L.SimpleRNN(2, return_sequences=True), X),
    "on_padded_model": (OnPadded, stacked, X),
    "on_padded_closure": (OnPadded, lambda: holder_of(L.Dense(2)), X),
    "spectral": (SpectralNorm, lambda: L.Dense(2), X.values),
    "spectral_remat": (SpectralNorm, lambda: under_remat(lambda: L.Dense(2)), X.values),
    "spectral_ragged": (SpectralNorm, lambda: SequenceConv(2, 3), X),
}


def snapshot(layer):
    def shallow(value):
        return list(map(id, value)) if isinstance(value, list | dict) else value

    attributes = {
        (path, name): shallow(value)
        for path, x in walk(layer)
        for name, value in vars(x).items()
        if name not in BOOKKEEPING
    }
    return attributes, [weight.numpy().tolist() for weight in layer.variables]


def restart_random_numbers():
    keras.utils.set_random_seed(1)


def next_random_numbers():
    return [random.random(), np.random.random(), float(keras.random.uniform(()))]


@pytest.mark.filterwarnings("ignore:Layer 'holder.*does not support masking")
@pytest.mark.parametrize("case", CASES)
def test_no_attribute_or_weight_changes_and_no_global_random_number_is_drawn(case):
    wrap, make, x = CASES[case]
    layer = make()
    layer(x if wrap is SpectralNorm else X.values if wrap is PerStep else X[:1].to_tensor())
    attributes, weights = snapshot(layer)
    restart_random_numbers()
    expected = next_random_numbers()
    restart_random_numbers()

    wrapper = wrap(layer)
    with tf.GradientTape() as tape:
        y = flat(wrapper(x, training=True))
    tape.gradient(y, wrapper.trainable_variables)
    tf.function(wrapper, autograph=False).get_concrete_function(x)

    assert next_random_numbers() == expected
    now, new_weights = snapshot(layer)
    assert now.keys() == attributes.keys()
    assert [key for key in now if now[key] is not attributes[key] != now[key]] == []
    assert new_weights == weights


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
def test_on_padded_changes_no_other_model_with_the_same_layer():
    lstm = L.LSTM(2, return_sequences=True)
    embed, pool = L.Embedding(5, 4, mask_zero=True), L.GlobalAveragePooling1D()
    before = pool(lstm(embed(IDS)))
    OnPadded(lstm)(X)
    assert_close(pool(lstm(embed(IDS))), before, 0)


def test_a_failed_call_leaves_the_layer_as_it_was():
    layer = L.SimpleRNN(2)
    wrapper, supported = OnPadded(layer), layer.supports_masking
    wrapper(X)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        wrapper(rows([2], 5))
    assert layer.supports_masking == supported


@pytest.mark.parametrize("inside", [False, True], ids=["whole", "inside"])
@pytest.mark.slow
def test_recurrent_layers_keep_their_masks_under_remat(inside):
    def gradients(scope):
        keras.utils.set_random_seed(0)
        with scope:
            model = stacked()
            model.build((None, None, 4))
        with contextlib.nullcontext() if inside else scope:
            layer = OnPadded(model)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(layer(X.to_tensor(), mask=tf.sequence_mask([3, 1, 2]))))
        return tape.gradient(loss, layer.trainable_variables)

    found, expected = map(gradients, (keras.RematScope("full"), contextlib.nullcontext()))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_a_layer_that_was_once_normalised_can_be_quantised():
    dense, x = L.Dense(4), normal(3, 4)
    wrapper = SpectralNorm(dense)
    wrapper(x)
    before = dense(x)
    dense.quantize("int8")
    assert_close(dense(x), before, 0.05)
    with pytest.raises(ValueError, match=r"float weights.*quantised to int8"):
        wrapper(x)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Keras lists the layers that it skipped
@pytest.mark.parametrize("name", ["GPTQConfig", "AWQConfig"])
@pytest.mark.slow
def test_calibrated_quantisation_skips_a_normalised_layer(name):
    if not hasattr(keras.quantizers, name):
        pytest.skip(f"Keras {keras.__version__} has no {name}")
    embed, normalised, dense = L.Embedding(5, 8), SpectralNorm(L.Dense(8)), L.Dense(8)
    block = keras.Sequential([normalised, dense])
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embed, block])
    before = model(IDS)
    config = getattr(keras.quantizers, name)(
        dataset=[IDS[1:]] * 8,
        tokenizer=lambda ids: ids,
        num_samples=8,
        sequence_length=4,
        group_size=-1,
        quantization_layer_structure={"pre_block_layers": [embed], "sequential_blocks": [block]},
    )
    model.quantize(config=config)
    assert normalised.layer.quantization_mode is None
    assert dense.quantization_mode is not None
    assert_close(model(IDS), before, 0.02)


PENALISED = {
    "conv": lambda **options: SequenceConv(2, 3, **options),
    "per_step": lambda **options: PerStep(L.Dense(2), **options),
    "shuffle": lambda **options: ShuffleChannel(2, **options),
    "spectral": lambda **options: SpectralNorm(SequenceConv(2, 3), **options),
}


@pytest.mark.parametrize("name", PENALISED)
def test_a_stateless_call_returns_the_activity_loss_and_keeps_the_regularizer(name):
    layer = PENALISED[name](activity_regularizer="l2")
    layer(X)
    expected, state = layer.losses, (layer.trainable_variables, layer.non_trainable_variables)
    assert_close(layer.stateless_call(*state, X, return_losses=True)[2], expected)
    assert layer.get_config()["activity_regularizer"]["class_name"] == "L2"


@pytest.mark.parametrize("by_name", [False, True])
def test_an_activity_loss_skips_the_padding_however_the_mask_comes(by_name):
    def penalty(y):
        return tf.reduce_sum((y - 1) ** 2)

    layer = OnPadded(L.MultiHeadAttention(1, 2), activity_regularizer=penalty)
    layer(X, X)
    expected, state = layer.losses, (layer.trainable_variables, layer.non_trainable_variables)
    mask = tf.sequence_mask(X.row_lengths())
    x = X.to_tensor() if by_name else L.Masking()(X.to_tensor())
    masks = {"query_mask": mask, "value_mask": mask} if by_name else {}
    assert_close(layer.stateless_call(*state, x, x, return_losses=True, **masks)[2], expected)
    layer(x, x, **masks)
    assert_close(layer.losses, expected)


def test_remat_keeps_the_regularizer_and_its_gradient():
    def gradient(scope):
        keras.utils.set_random_seed(0)
        with scope:
            layer = SequenceConv(2, 3, activity_regularizer="l2")
        with tf.GradientTape() as tape:
            y = layer(tf.constant(normal(2, 3, 4)), mask=tf.sequence_mask([3, 1]))
            loss = tf.reduce_sum(y) + 100 * sum(layer.losses)
        found = tape.gradient(loss, layer.kernel)
        assert layer.get_config()["activity_regularizer"]["class_name"] == "L2"
        return found

    assert_close(gradient(keras.RematScope("full")), gradient(contextlib.nullcontext()))


def test_every_wrapper_has_a_case():
    wrappers = {type(x) for sample in SAMPLES if hasattr(x := sample.make(), "layer")}
    assert wrappers == {wrap for wrap, _, _ in CASES.values()}
