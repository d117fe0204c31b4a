import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.forked import run_forked
from tests.helpers import assert_close, normal
from tfops import add_spectral_norm, remove_spectral_norm
from tfops.layers import PerStep, SequenceConv, SequencePool, SpectralNorm

pytestmark = pytest.mark.usefixtures("op_by_op")

X = normal(5, 3, 4)


def nested_model(across=True):
    """One Dense is shared: with a model inside this one, or else within this one."""
    shared = L.Dense(4, activation="tanh", name="shared")
    inner = keras.Sequential(
        [keras.Input((3, 4)), shared if across else L.Dense(4), L.BatchNormalization()],
        name="inner",
    )
    x = keras.Input((3, 4))
    y = shared(inner(x)) + 2 * shared(x)
    y = L.MultiHeadAttention(2, 2, name="attention")(y, y)
    return keras.Model(x, {"scores": L.GRU(2, name="gru")(y)})


@pytest.mark.slow
def test_add_wraps_each_layer_once_and_copies_the_weights():
    model = nested_model()
    model.get_layer("gru").trainable = False
    before = model.get_weights()
    wrapped = add_spectral_norm(model, power_iterations=2)
    shared = wrapped.get_layer("shared")
    assert shared is wrapped.get_layer("inner").layers[0]
    assert [x.name for x in wrapped.layers if isinstance(x, SpectralNorm)] == [
        "shared",
        "attention",
        "gru",
    ]
    assert shared.power_iterations == 2
    assert not wrapped.get_layer("gru").trainable_weights
    kernel = model.get_layer("shared").kernel.numpy()
    assert_close(shared.layer.kernel, kernel, 0)
    assert_close(shared.sigma["kernel"], np.linalg.norm(kernel, 2))
    assert len(add_spectral_norm(wrapped).weights) == len(wrapped.weights)

    wrapped.compile("adam", "mse")
    wrapped.fit(X, {"scores": normal(5, 2)}, verbose=0)
    for now, old in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(now, old)


def test_add_with_weight_names():
    wrapped = add_spectral_norm(nested_model(), weight_names=["recurrent_kernel"])
    assert [list(x.sigma) for x in wrapped.layers if isinstance(x, SpectralNorm)] == [
        ["recurrent_kernel"]
    ]
    with pytest.raises(ValueError, match=r"`weight_names`.*\['kernal'\]"):
        add_spectral_norm(nested_model(), weight_names=["kernel", "kernal"])


def test_remove_keeps_layers_shared():
    wrapped = add_spectral_norm(nested_model())
    plain = remove_spectral_norm(wrapped)
    assert plain.get_layer("shared") is plain.get_layer("inner").layers[0]
    assert_close(plain(X)["scores"], wrapped(X)["scores"])


@pytest.mark.slow
def test_remove_keeps_the_outputs_and_loads_without_tfops(tmp_path):
    wrapped = add_spectral_norm(nested_model(across=False))  # Keras can't reload the other kind
    wrapped.compile(keras.optimizers.Adam(0.01), "mse")
    wrapped.fit(X, {"scores": normal(5, 2)}, epochs=3, verbose=0)
    wrapped.save(tmp_path / "wrapped.keras")
    expected = wrapped(X)["scores"]
    plain = remove_spectral_norm(keras.saving.load_model(tmp_path / "wrapped.keras"))
    assert_close(plain(X)["scores"], expected)

    plain.save(tmp_path / "plain.keras")
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys; sys.modules['tfops'] = None; import keras, numpy as np; d = sys.argv[1]; "
        "model = keras.saving.load_model(d + '/plain.keras'); "
        "np.save(d + '/y.npy', model(np.load(d + '/x.npy'))['scores'])"
    )
    run_forked("-c", script, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), expected)


def test_remove_reaches_into_other_layers_and_lora():
    lora = SpectralNorm(L.Dense(4))
    model = keras.Sequential(
        [
            keras.Input((3, 4)),
            lora,
            L.TimeDistributed(SpectralNorm(L.Dense(4), max_norm=0.5)),
            L.Lambda(lambda x: x * 2),
            SpectralNorm(keras.Sequential([L.Conv1D(4, 2), L.Dense(3)])),
            SpectralNorm(L.Conv1D(2, 2), operator_norm=True),
            L.RNN(SpectralNorm(L.GRUCell(2))),
        ]
    )
    lora.layer.enable_lora(2, b_initializer="random_normal")
    plain = remove_spectral_norm(model)
    assert "tfops" not in str(plain.get_config())
    assert_close(plain(X), model(X))


def test_ragged_models_stay_ragged():
    lookup = L.TextVectorization(ragged=True)
    lookup.adapt(["a b c", "c d"])
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            lookup,
            L.Embedding(6, 4),
            SequenceConv(4, 2),
            PerStep(L.Dense(3)),
            SequencePool(),
        ]
    )
    wrapped, texts = add_spectral_norm(model), tf.constant(["a d", "", "c x b"])
    assert sum(isinstance(layer, SpectralNorm) for layer in wrapped.layers) == 3
    assert_close(wrapped.layers[0](texts), lookup(texts), 0)
    assert_close(remove_spectral_norm(wrapped)(texts), wrapped(texts))
    ragged = keras.Sequential([keras.Input((None, 2), ragged=True), SequenceConv(2, 2)])
    assert add_spectral_norm(ragged).inputs[0].ragged


def test_copies_keep_adapted_state_custom_functions_and_frozen_weights():
    def doubled(x):
        return 2 * x

    texts = tf.constant(["a b b", "c a", "b"])
    counts, scale = L.TextVectorization(output_mode="tf_idf"), L.Normalization()
    counts.adapt(texts)
    scale.adapt(counts(texts))
    square = L.Lambda(lambda x: tf.square(x), output_shape=(4,))
    last = SpectralNorm(L.Dense(2, activation=doubled))
    model = keras.Sequential([keras.Input((), dtype="string"), counts, scale, square, last])
    last.layer.bias.trainable = False
    for copy in (add_spectral_norm(model), remove_spectral_norm(model)):
        assert_close(copy(texts), model(texts))
        assert [weight.name for weight in copy.trainable_weights] == ["kernel"]


def test_a_layer_shared_between_wrappers_is_refused():
    x, dense = keras.Input((4,)), L.Dense(4)
    with pytest.raises(ValueError, match="share the wrapper"):
        remove_spectral_norm(keras.Model(x, SpectralNorm(dense)(SpectralNorm(dense)(x))))


class Subclassed(keras.Model):
    def call(self, x):
        return x


@pytest.mark.parametrize("transform", [add_spectral_norm, remove_spectral_norm])
@pytest.mark.parametrize(
    "make", [Subclassed, lambda: keras.Sequential([L.Dense(2)]), lambda: L.Dense(2)]
)
def test_other_models_are_refused(transform, make):
    with pytest.raises(ValueError, match="`model` must be a built Functional or Sequential"):
        transform(make())


def times(factor):
    def scaled(x):
        return factor * x

    return scaled


class Scaled(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.offsets, self.dense = factor, [0.0], L.Dense(2)
        self.apply = lambda x: self.dense(x)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.factor * self.apply(x) + self.offsets[0]


class Doubling(keras.Sequential):
    def call(self, x):
        return 2 * super().call(x)


COPIERS = [remove_spectral_norm, lambda x: add_spectral_norm(x, learn_gain=True)]


@pytest.mark.parametrize("copy", COPIERS, ids=["remove", "add"])
class TestFaithfulCopies:
    def test_closures_from_one_factory(self, copy):
        dense = [L.Dense(1, times(n), kernel_initializer="ones") for n in (2, 5)]
        model = keras.Sequential([keras.Input((1, 1)), PerStep(keras.Sequential(dense))])
        assert_close(copy(model)(np.ones((1, 1, 1))), [[[10]]])

    def test_attributes_that_were_set_later(self, copy):
        layer, x = Scaled(), normal(3, 2)
        model = keras.Sequential([keras.Input((2,)), layer])
        layer.factor, layer.offsets[0], layer.dense.activation = 3.0, 1.0, times(7)
        result, expected = copy(model), model(x)
        layer.offsets[0] = 5.0
        layer.dense.kernel.assign(0 * layer.dense.kernel)
        assert_close(result(x), expected)

    def test_an_inner_subclass_keeps_its_call(self, copy):
        inner, x = Doubling([keras.Input((2,)), L.Dense(2)]), normal(3, 2)
        model = keras.Sequential([keras.Input((2,)), inner])
        assert_close(copy(model)(x), 2 * inner.layers[0](x))

    def test_a_subclass_with_its_own_methods_is_refused(self, copy):
        class Training(keras.Model):
            def train_step(self, data): ...

        x = keras.Input((2,))
        with pytest.raises(ValueError, match=r"Doubling with its own \['call'\]"):
            copy(Doubling([x, L.Dense(2)]))
        with pytest.raises(ValueError, match=r"Training with its own \['train_step'\]"):
            copy(Training(x, L.Dense(2)(x)))

    def test_a_later_function_of_the_layers_state_is_refused(self, copy):
        layer = Scaled(name="own")
        model = keras.Sequential([keras.Input((2,)), layer])
        layer.apply = lambda x: -layer.dense(x)
        with pytest.raises(ValueError, match=r"`own`, whose copy has other values of \['apply'\]"):
            copy(model)

    def test_a_lambda_that_reads_another_layers_weights_is_refused(self, copy):
        dense = L.Dense(2)
        tied = L.Lambda(lambda x: x @ dense.kernel, name="tied")
        with pytest.raises(ValueError, match="`tied`, whose copy has the original's weights"):
            copy(keras.Sequential([keras.Input((2,)), dense, tied]))
