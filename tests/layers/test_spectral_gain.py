"""`learn_gain`, which lets a trained model keep its outputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.helpers import normal
from tests.layers.test_spectral_norm import dense, norm
from tfops.layers import SpectralNorm

IMAGES = normal(32, 6, 6, 3)
CLASSES = (IMAGES[..., 0].mean((1, 2)) > 0).astype("int32")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(model, rate, epochs):
    model.compile(keras.optimizers.Adam(rate), LOSS)
    return model.fit(IMAGES, CLASSES, 32, epochs, verbose=0, shuffle=False).history["loss"]


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    image = keras.Input((6, 6, 3))
    x = L.ReLU()(L.BatchNormalization(momentum=0.5)(L.Conv2D(4, 3)(image)))
    y = L.BatchNormalization(momentum=0.5)(L.DepthwiseConv2D(3, 1, "same", 2)(x))
    y = L.Conv2D(4, 1, groups=2)(L.ReLU()(y))
    model = keras.Model(image, L.Dense(2)(L.GlobalAveragePooling2D()(x + y)))
    fit(model, 0.03, 15)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"per_group": True}, {"operator_norm": True}, {"tolerance": 0.01}], ids=str
)
def test_a_trained_model_keeps_its_outputs(trained, options, op_by_op):
    wanted = trained(IMAGES)
    tunable = tfops.add_spectral_norm(trained, learn_gain=True, **options)
    np.testing.assert_allclose(tunable(IMAGES), wanted, atol=1e-4)
    assert np.abs(tfops.add_spectral_norm(trained, **options)(IMAGES) - wanted).max() > 0.1


@pytest.mark.full
def test_fine_tuning_goes_on_and_the_gains_are_saved_and_folded_in(trained, tmp_path):
    tunable = tfops.add_spectral_norm(trained, learn_gain=True, per_group=True)
    gains = [x for x in tunable.trainable_weights if x.name == "gain"]
    assert [tuple(x.shape) for x in gains] == [(), (4,), (2,), ()]
    before = [x.numpy() for x in gains]
    reached = LOSS(CLASSES, tfops.remove_spectral_norm(trained)(IMAGES, training=True))
    losses = fit(tunable, 0.01, 10)
    assert losses[0] == pytest.approx(float(reached), abs=1e-4)
    assert losses[-1] < 0.8 * losses[0]
    assert np.all(gains[-1].numpy() != before[-1])
    assert np.all(gains[-2].numpy() != before[-2])
    tunable.save(tmp_path / "model.keras")
    for copy in (
        keras.models.load_model(tmp_path / "model.keras"),
        tfops.remove_spectral_norm(tunable),
    ):
        np.testing.assert_allclose(copy(IMAGES), tunable(IMAGES), atol=1e-5)
    norms = list(tfops.measure_spectral_norms(tunable).values())
    np.testing.assert_allclose(norms, [np.abs(x.numpy()).max() for x in gains], rtol=0.02)


def test_the_layer_computes_with_the_gain_times_the_normalised_weight():
    matrix, x = normal(3, 2), normal(4, 3)
    layer = SpectralNorm(dense(matrix), learn_gain=True)
    layer(x)
    [gain] = [weight for weight in layer.weights if weight.name == "gain"]
    gain.assign(7.0)
    with tf.GradientTape() as tape:
        y = layer(x)
    np.testing.assert_allclose(y, 7 * x @ matrix / norm(matrix), rtol=1e-4)
    np.testing.assert_allclose(tape.gradient(y, gain), np.sum(y) / 7, rtol=1e-4)


def test_a_layer_that_is_built_while_tracing_starts_from_sigma_too():
    matrix, x = 5 * normal(3, 2), normal(4, 3)
    layer = SpectralNorm(dense(matrix), learn_gain=True)
    np.testing.assert_allclose(tf.function(layer)(x), x @ matrix, rtol=1e-4)


def test_a_frozen_layer_has_a_frozen_gain():
    model = keras.Sequential([keras.Input((3,)), L.Dense(2, trainable=False), L.Dense(2)])
    frozen, free = tfops.add_spectral_norm(model, learn_gain=True).layers
    assert not frozen.trainable_weights
    assert len(free.trainable_weights) == 3
    frozen.trainable = True
    assert len(frozen.trainable_weights) == 3


def test_a_weight_of_zeros_can_still_learn():
    layer = SpectralNorm(dense(np.zeros((3, 2))), learn_gain=True)
    with tf.GradientTape() as tape:
        y = layer(np.ones((1, 3), "float32"))
    gradient = tape.gradient(y, layer.layer.kernel).numpy()
    assert not y.numpy().any()
    assert gradient.all()
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_a_weight_of_zeros_starts_with_small_steps_and_goes_on_to_fit(optimizer):
    layer = SpectralNorm(dense(np.zeros((3, 2))), learn_gain=True)
    model = keras.Sequential([keras.Input((3,)), layer])
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    y = x[:, :2] * [1, -0.5]
    model.compile(optimizer(0.02), "mse")
    model.train_on_batch(x, y)
    assert 0 < np.abs(model(x)).max() < 1e-2

    for _ in range(300):
        model.train_on_batch(x, y)
    assert np.mean((model(x) - y) ** 2) < 0.1 * np.mean(y**2)
