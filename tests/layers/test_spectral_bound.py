"""SpectralNorm's promise: a true norm of 1, whatever happens to the weights and the model."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.axes import added, only
from tests.helpers import ROOT, assert_close, differences, normal
from tests.layers.test_spectral_norm import dense, norm
from tfops import measure_spectral_norms
from tfops.layers import SpectralNorm


def with_spectrum(values, rows, columns):
    """Always on the same singular vectors."""
    left, right = (np.linalg.qr(normal(n, len(values)))[0] for n in (rows, columns))
    return (left * values @ right.T).astype("float32")


@pytest.mark.parametrize("options", [{}, {"tolerance": 1e-3}], ids=str)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.diag([2.0, 1]), np.diag([2.0, 100])),
        (np.diag([2.0, 1]), np.diag([2.0, 2.2])),
        (with_spectrum([2, 1, 1], 40, 60), with_spectrum([2, 1, 2.3], 40, 60)),
        (with_spectrum([2, 1, 1], 300, 40), with_spectrum([2, 2.3, 1], 300, 40)),
        (np.diag([2.0] + [1] * 199), np.diag([2.0] + [1] * 198 + [4])),
        (with_spectrum([2] + [1] * 199, 200, 300), with_spectrum([2, 5] + [1] * 198, 200, 300)),
    ],
    ids=["diagonal", "close", "wide", "tall", "large diagonal", "large"],
)
@pytest.mark.slow
def test_no_replaced_weight_hides_behind_the_vectors(old, new, options):
    inner = L.Dense(old.shape[1], use_bias=False)
    inner.build((None, len(old)))
    inner.set_weights([old])
    model = keras.Sequential([keras.Input(old.shape[:1]), SpectralNorm(inner, **options)])
    model.layers[0].layer.set_weights([new])
    eye = np.eye(len(old))
    assert_close(model.layers[0].sigma["kernel"] / norm(new), 1, 1e-4)
    assert_close(tfops.remove_spectral_norm(model)(eye), model(eye))
    assert_close(norm(model(eye, training=True)), 1, 1e-4)


@pytest.mark.parametrize("options", [{}, {"tolerance": 1e-3}], ids=str)
def test_nor_does_a_convolutions(options):
    inner = L.Conv1D(2, 1, kernel_initializer=keras.initializers.Constant([np.diag([2.0, 0])]))
    layer = SpectralNorm(inner, operator_norm=True, **options)
    layer.build((None, 5, 2))
    inner.kernel.assign([np.diag([2.0, 100])])
    assert_close(layer.sigma["kernel"], 100)


@pytest.mark.parametrize("options", [{}, {"tolerance": 1e-4}], ids=str)
@pytest.mark.parametrize("size", [4, 130])
@pytest.mark.parametrize("spoiled", ["nan", "inf", "vectors"])
@pytest.mark.slow
def test_it_recovers_from_nan(spoiled, size, options):
    good, eye = with_spectrum([3, 2, 1], size, size), np.eye(size)
    layer = SpectralNorm(dense(good), **options)
    layer(eye)
    if spoiled == "vectors":  # as in a file that was saved after such a step
        layer.set_weights([np.full(size, np.nan)] * 2 + [good])
    else:
        layer.layer.set_weights([good + np.diag([float(spoiled)] + [0] * (size - 1))])
        assert not np.isfinite(layer(eye, training=True)).all()
        assert np.isfinite(layer.get_weights()[:2]).all()
        layer.layer.set_weights([good])
    assert_close(layer(eye, training=True), good / 3, 1e-4)


def test_the_raw_op_hands_back_its_vectors_for_a_nan_weight():
    result = tfops.raw.spectral_norm([[np.nan, 1], [0, 1]], [1.0, 0], [0, 1.0])
    assert np.isnan(result.sigma)
    assert_close([result.u, result.v], [[1, 0], [0, 1]], 0)


def recurrent_model():
    return keras.Sequential([keras.Input((2, 3)), SpectralNorm(L.GRU(3))])


def test_a_tensorflow_checkpoint_holds_the_vectors(tmp_path):
    model, copy = recurrent_model(), recurrent_model()
    path = tf.train.Checkpoint(model=model).write(tmp_path / "new")
    tf.train.Checkpoint(model=copy).read(path).assert_consumed()
    for pair in zip(copy.get_weights(), model.get_weights(), strict=True):
        assert_close(*pair, 0)


def test_a_checkpoint_of_the_first_release_loads():
    """It was written by `tf.train.Checkpoint(model=model).write`, with the kernel `diag(1, 4)`."""
    model = keras.Sequential([keras.Input((2,)), SpectralNorm(L.Dense(2))])
    tf.train.Checkpoint(model=model).read(ROOT / "tests/data/checkpoint/0.1.0").expect_partial()
    assert_close(model(np.eye(2)), np.diag([0.25, 1]))


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("make", [lambda: L.Dense(3), lambda: L.MultiHeadAttention(1, 2)])
@pytest.mark.slow
def test_remat_changes_no_gradient(make, graph):
    def step(scope):
        keras.utils.set_random_seed(0)
        with scope:
            layer = SpectralNorm(make(), seed=0)
            x = [tf.constant(normal(2, 2, 4))] * (1 if isinstance(layer.layer, L.Dense) else 2)
            layer(*x)

        def run():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(layer(*x, training=True)))
            return tape.gradient(loss, layer.trainable_variables)

        return (tf.function(run) if graph else run)()

    expected = step(contextlib.nullcontext())
    assert np.abs(expected[0]).max() > 1e-3
    for pair in zip(step(keras.RematScope("full")), expected, strict=True):
        assert_close(*pair)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Keras lists the layers that it skipped
@pytest.mark.slow
def test_quantising_a_model_skips_the_normalised_layers(tmp_path):
    model = keras.Sequential([keras.Input((8,)), SpectralNorm(L.Dense(8)), L.Dense(2)])
    x = normal(3, 8)
    before = model(x)
    model.quantize("int8")
    assert [model.layers[0].layer.quantization_mode, model.layers[1].quantization_mode] == [
        None,
        "int8",
    ]
    assert_close(model(x), before, 0.05)
    model.save(tmp_path / "model.keras")
    plain = tfops.remove_spectral_norm(keras.saving.load_model(tmp_path / "model.keras"))
    assert_close(plain(x), model(x))
    plain.layers[0].quantize("int8")
    assert_close(plain(x), before, 0.05)


@pytest.mark.parametrize("tolerance", [1e-2, 1e-4])
@pytest.mark.parametrize("shape", [(128, 128), (3, 500), (400, 200)], ids=str)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.slow
def test_tolerance_on_crowded_spectra_from_the_second_vector(shape, tolerance, scale):
    values = np.linspace(1, 0.9, min(shape)) ** 0.5
    values[1:] *= 1 - 3 * tolerance
    weight = with_spectrum(values, *shape)
    left, _, right = np.linalg.svd(weight, full_matrices=False)
    result = tfops.raw.spectral_norm(weight * scale, left[:, 1], right[1], tolerance=tolerance)
    assert 1 - 1e-5 <= norm(result.weight) <= 1 + 2 * tolerance


@added(operator=only([True, False], bool))
@pytest.mark.slow
@pytest.mark.full
def test_tolerance_holds_at_every_step_of_a_fast_optimizer_and_after_its_ema(operator):
    layers = [
        L.Conv1D(6, 3, activation="relu"),
        L.Flatten(),
        L.Dense(140),
        L.Dense(140),
        L.Dense(1),
    ]
    model = keras.Sequential([keras.Input((6, 2)), *layers])
    model = tfops.add_spectral_norm(model, tolerance=0.01, operator_norm=operator)
    model.compile(keras.optimizers.Adam(4e-3, 0.0, use_ema=True, ema_momentum=0.9), "hinge")

    def norms():
        conv, _, *others = model.layers
        kernels = [x.layer.kernel / x.sigma["kernel"] for x in (conv, *others)]
        if operator:
            basis = np.eye(12, dtype="float32").reshape(12, 6, 2)
            kernels[0] = tf.reshape(tf.nn.conv1d(basis, kernels[0], 1, "VALID"), [12, -1])
        return list(map(norm, kernels))

    for i in range(150):
        x = normal(32, 6, 2, seed=i)
        model.train_on_batch(x, np.sign(x[:, :, 0].std(1) - x[:, :, 1].std(1)))
        assert max(norms()) <= 1.02
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert max(norms()) <= 1.02
    assert_close(list(measure_spectral_norms(model).values()), norms(), 1e-4)


GROUPED = {
    "grouped": (lambda: L.Conv1D(6, 2, groups=2, use_bias=False), 2),
    "depthwise": (lambda: L.DepthwiseConv1D(2, depth_multiplier=2, use_bias=False), 4),
    "one group": (lambda: L.Conv1D(3, 2, use_bias=False), 1),
}


@added(
    kind=sorted(GROUPED), options=[{}, {"tolerance": 1e-12}, {"max_norm": 0.7}], policy=["float64"]
)
@pytest.mark.slow
def test_per_group(kind, options, policy):
    (make, groups), x = GROUPED[kind], normal(2, 3, 4, dtype="float64")
    layer, plain = SpectralNorm(make(), per_group=True, **options), make()
    layer(x), plain(x)
    kernel = layer.layer.kernel

    def by_svd(value):
        outputs = np.prod(value.shape[-2 if kind == "depthwise" else -1 :])
        parts = np.split(value.reshape(-1, outputs), groups, 1)
        limit = options.get("max_norm")
        parts = [y * (min(1, limit / norm(y)) if limit else 1 / norm(y)) for y in parts]
        plain.kernel.assign(np.hstack(parts).reshape(value.shape))
        return plain(x).numpy()

    with tf.GradientTape() as tape:
        y = layer(x, training=True)
        loss = tf.reduce_sum(tf.sin(y))
    assert_close(y, by_svd(kernel.numpy()), 1e-7)
    expected = differences(lambda value: np.sin(by_svd(value)).sum(), kernel.numpy())
    assert_close(tape.gradient(loss, kernel), expected, 1e-6)
    assert np.size(layer.sigma["kernel"]) == groups


def test_measuring_sees_a_lag_and_changes_nothing():
    layer = SpectralNorm(dense(np.diag([2.0, 1])), power_iterations=1)
    layer.build((None, 2))
    layer.layer.set_weights([np.diag([2.0, 2.06])])  # too little to count as replaced
    before = layer.get_weights()
    assert measure_spectral_norms(layer) == {layer.layer.kernel.path: pytest.approx(1.03, 1e-4)}
    for pair in zip(layer.get_weights(), before, strict=True):
        assert_close(*pair, 0)
    assert measure_spectral_norms(L.Dense(2)) == {}
    with pytest.raises(ValueError, match="`model` must be built"):
        measure_spectral_norms(SpectralNorm(L.Dense(2)))


@pytest.mark.slow
def test_exclude():
    inner = keras.Sequential([keras.Input((2, 4)), L.Dense(4)], name="inner")
    layers = [L.Embedding(3, 4), L.Dense(4, name="kept"), inner, L.Dense(2, name="last")]
    layers += [L.Bidirectional(L.SimpleRNN(2, name="rnn"))]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    exclude = ["last", L.Embedding, "inner", "backward_rnn"]
    result = tfops.add_spectral_norm(model, exclude=exclude)
    assert [isinstance(x, SpectralNorm) for x in result.layers] == [0, 1, 0, 0, 1]
    paths = list(measure_spectral_norms(result))
    assert [path.count("forward") for path in paths] == [0, 1, 1]
    with pytest.raises(ValueError, match=r"`exclude` must name layers.*\['lost'\]"):
        tfops.add_spectral_norm(model, exclude=["last", "lost"])
    with pytest.raises(TypeError, match="`exclude` must hold layer names and classes"):
        tfops.add_spectral_norm(model, exclude=[layers[0]])


def test_a_file_of_keras_own_wrapper_points_to_the_recipe(tmp_path):
    old, new = (
        keras.Sequential([keras.Input((2,)), wrapper(L.Dense(2))])
        for wrapper in (L.SpectralNormalization, SpectralNorm)
    )
    old.save_weights(tmp_path / "old.weights.h5")
    with pytest.raises(ValueError, match=r"SpectralNormalization.*docs/porting.md"):
        new.load_weights(tmp_path / "old.weights.h5")


@pytest.mark.parametrize("top", [1.03, 1.015])
@pytest.mark.slow
def test_the_largest_value_does_not_hide_behind_a_crowd(top):
    rng = np.random.default_rng(0)
    for _ in range(150):
        values = rng.permutation(np.concatenate([[top], np.ones(128), rng.random(127)]))
        u = rng.standard_normal(256) / 16
        result = tfops.raw.spectral_norm(np.diag(values).astype("float32"), u, u, tolerance=0.01)
        assert top / result.sigma <= 1.01


def test_the_default_holds_the_bound_under_adam_and_after_any_change():
    dense, x = keras.layers.Dense(256), normal(64, 256)
    model = keras.Sequential([keras.Input((256,)), SpectralNorm(dense)])
    model.compile(keras.optimizers.Adam(4e-3), "mse")

    def norm():
        return np.linalg.norm(model(np.eye(256)) - dense.bias, 2)

    for step in range(40):
        model.train_on_batch(x, 5 * normal(64, 256, seed=step))
        assert step % 8 < 7 or abs(norm() - 1) < 0.02
    left, values, right = np.linalg.svd(dense.kernel.numpy())
    values[100] = 1.04 * values[0]  # a change that the stored vectors don't see
    dense.kernel.assign(left * values @ right)
    assert abs(norm() - 1) < 0.02
    folded = tfops.remove_spectral_norm(model).layers[0].kernel.numpy()
    assert abs(np.linalg.norm(folded, 2) - 1) < 0.02
