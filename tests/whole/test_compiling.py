"""Keras compiles a masked model whole, and once. It leaves every other model uncompiled."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

import tfops
from tests.forked import run_forked
from tests.helpers import normal, rows
from tfops import layers as L
from tfops._keras.private import with_mask


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.full
def test_five_masks_compile_once_and_train_as_uncompiled(tmp_path):
    output = run_forked(Path(__file__).with_name("fit_both_ways.py"), tmp_path)
    results = json.loads(output.splitlines()[-1])
    assert {name: x["compilations"] for name, x in results.items()} == dict.fromkeys(results, 1)
    assert [x["apart"] < 1e-5 for x in results.values()] == [True] * 3, results


def stack(*layers, ragged=False, mask_zero=True, steps=None):
    ids = keras.Input((steps,), dtype="int32", ragged=ragged)
    return keras.Sequential([ids, K.Embedding(5, 4, mask_zero=mask_zero), *layers])


def conv(**options):
    return L.SequenceConv(4, 2, **options)


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.supports_masking = conv(), True

    def call(self, x, mask=None):
        return self.conv(x, mask=mask)


class OwnMask(keras.Layer):
    def call(self, x):
        return x + 0

    def compute_mask(self, x, mask=None):
        return x[:, :, 0] > 0


def called(model, x):
    model(x)
    return model


def unbuilt():
    return keras.Sequential([K.Embedding(5, 4, mask_zero=True), conv()])


def trees():
    nodes, parents = keras.Input((3, 4)), keras.Input((3,), dtype="int32")
    return keras.Model([nodes, parents], L.TreeConv(2)([nodes, parents]))


def own_mask():
    x, mask = keras.Input((None, 4)), keras.Input((None,), dtype="bool")
    return keras.Model([x, mask], conv()(conv(strides=2)(x, mask=mask)))


IDS, RAGGED_IDS = np.array([[1, 0]]), tf.ragged.constant([[1], []])
COMPILED = {
    "masked": lambda: stack(conv(), L.SequencePool()),
    "after_a_stride": lambda: stack(conv(strides=2), L.SpectralNorm(conv()), L.SequencePool()),
    "masking": lambda: keras.Sequential([keras.Input((None, 4)), K.Masking(), conv()]),
    "own_mask": own_mask,
    "own_mask_layer": lambda: stack(OwnMask(), conv(), mask_zero=False),
    "fixed_length": lambda: stack(conv(), mask_zero=False, steps=7),
    "own_block": lambda: stack(Block()),
    "inner_model": lambda: stack(keras.Sequential([conv()]), L.SequencePool()),
    "called": lambda: called(unbuilt(), IDS),
    "with_spectral_norm_added": lambda: tfops.add_spectral_norm(stack(conv())),
}
UNCOMPILED = {
    "ragged": lambda: stack(conv(), ragged=True),
    "flag_lost": lambda: stack(K.LayerNormalization(), conv(), ragged=True),
    "flag_lost_spectral": lambda: stack(K.Activation("relu"), L.SpectralNorm(conv()), ragged=True),
    "flag_lost_block": lambda: stack(Block(), L.SequencePool(), ragged=True),
    "flag_lost_inner_model": lambda: stack(keras.Sequential([conv()]), ragged=True),
    "may_be_ragged": lambda: stack(conv(), mask_zero=False),
    "unbuilt": unbuilt,
    "called_on_ragged": lambda: called(unbuilt(), RAGGED_IDS),
    "called_on_both": lambda: called(called(stack(conv()), RAGGED_IDS), IDS),
    "to_ragged": lambda: stack(L.ToRagged()),
    "to_padded": lambda: stack(L.ToPadded()),
    "trees": trees,
    "own_regularizer": lambda: stack(L.SpectralNorm(conv(), activity_regularizer=tf.reduce_min)),
}


@pytest.mark.parametrize("name", COMPILED | UNCOMPILED)
@pytest.mark.usefixtures("op_by_op")
@pytest.mark.filterwarnings("ignore:Layer .sequential.* was passed an input with a mask")
def test_what_keras_compiles_on_a_gpu(name, request):
    model = (COMPILED | UNCOMPILED)[name]()
    request.getfixturevalue("gpu")
    model.compile("sgd", "mse")
    assert model.jit_compile == (name in COMPILED)


def test_a_reloaded_model_is_still_compiled(tmp_path):
    model = COMPILED["after_a_stride"]()
    model.compile("sgd", "mse", jit_compile=True)
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").jit_compile


def test_a_setting_of_your_own_stays():
    layer = conv()
    layer(normal(1, 2, 4))
    layer.supports_jit = False
    layer(normal(1, 2, 4))
    assert not layer.supports_jit
    layer.supports_jit = True
    layer(rows([1], 4))
    assert not layer.supports_jit


def compiled(function, *arguments):
    specs = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in arguments]
    return tf.function(function, specs, jit_compile=True, autograph=False)(*arguments)


@pytest.mark.slow
def test_xla_refuses_a_mask_or_labels_of_another_shape():
    x, pool, loss = normal(2, 3, 1), L.SequencePool(), tfops.PerStepLoss("mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="mask_must_have_the_rows_and_steps"):
        compiled(lambda x, mask: pool(x, mask=mask), x, np.ones((3, 2), bool))
    with pytest.raises(tf.errors.InvalidArgumentError, match="y_true_must_have_the_rows_and"):
        compiled(loss, normal(3, 2, 1), x)


@pytest.mark.slow
def test_masks_that_differ_give_nan_since_xla_cannot_raise():
    add, x, mask = L.PerStep(K.Add()), normal(1, 2, 1), np.array([[True, False]])
    for other in (mask, ~mask):
        y = compiled(lambda x, a, b: add([x, 2 * x], mask=[a, b]), x, mask, other)
        np.testing.assert_allclose(y[0, 0], 3 * x[0, 0] if other is mask else np.nan, 1e-6)


@pytest.mark.slow
def test_a_loss_that_xla_would_get_wrong_gives_nan():
    """XLA rolls all the slots that it stores, and not the real steps alone."""
    loss = tfops.PerStepLoss(lambda labels, y: tf.reduce_sum(labels * tf.roll(y, 1, 0), -1))
    x, mask = normal(2, 3, 2), np.array([[1, 0, 1], [0, 1, 0]], bool)
    assert np.isnan(compiled(lambda x, mask: loss(x, with_mask(x + 1, mask)), x, mask))
