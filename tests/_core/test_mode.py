"""Who decides between compiled and plain, and the warning inside a caller's XLA."""

import concurrent.futures
import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.helpers import assert_close, compiled_kernels, normal, rows, set_xla
from tfops import raw
from tfops._core import mode
from tfops.layers import SequenceConv, SequencePool, ShuffleChannel, SpectralNorm, ToRagged

X, FILTER = rows([3, 0, 2], 4), normal(12, 4)


def compiled(function):
    graph = tf.function(function, autograph=False).get_concrete_function().graph
    return compiled_kernels(graph.as_graph_def())


def both_ops():
    weight = raw.spectral_norm(FILTER, tf.ones(12), tf.ones(4)).weight
    return raw.sequence_conv(X, weight)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(True, {"conv", "normalise"}), ("auto", {"normalise"}), (False, set())],
)
def test_set_xla_on_a_cpu(setting, expected, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda *_: [])
    with set_xla(setting):
        assert compiled(both_ops) == expected


@pytest.mark.usefixtures("gpu")
def test_auto_compiles_what_fuses_on_a_gpu_unless_it_has_no_xla(monkeypatch):
    assert compiled(both_ops) == {"normalise"}
    assert compiled(lambda: raw.sequence_conv(X, FILTER[:3], groups=4, dilation=9)) == {"conv"}
    monkeypatch.setattr(tf.test, "is_built_with_gpu_support", lambda: False)  # a plug-in's
    assert compiled(both_ops) == set()


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("setting", ["auto", True])
def test_auto_compiles_a_layer_only_in_training(setting):
    layer = SpectralNorm(SequenceConv(4, 3))
    layer.build(X.shape)
    with set_xla(setting):
        assert "normalise" in compiled(lambda: layer(X, training=True))
        assert compiled(lambda: layer(X)) == ({"conv", "normalise"} if setting is True else set())


def test_without_xla_overrides_set_xla_in_its_own_thread():
    with set_xla(True), tfops.without_xla(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert compiled(both_ops) == set()
        assert pool.submit(compiled, both_ops).result() == {"conv", "normalise"}


@pytest.mark.parametrize("value", [1, None, "on"])
def test_bad_setting(value):
    with pytest.raises(ValueError, match=f"`mode` must be True, False or 'auto'.*{value}"):
        tfops.set_xla(value)


def test_the_variable(monkeypatch):
    for value, expected in [("1", True), ("0", False), ("auto", "auto"), ("", "auto")]:
        monkeypatch.setenv("TFOPS_XLA", value)
        assert mode._from_environment() == expected
    monkeypatch.setenv("TFOPS_XLA", "yes")
    with pytest.raises(ValueError, match=r"`TFOPS_XLA` must be 1, 0 or auto.*'yes'"):
        mode._from_environment()


class Late(keras.Model):
    """Its layers don't exist yet when Keras decides whether to compile."""

    def build(self, input_shape):
        embedding = L.Embedding(5, 2, mask_zero=True)
        self.inner = keras.Sequential([embedding, ToRagged(), SequencePool()])

    def call(self, x):
        return self.inner(x)


class OwnLayer(keras.Layer):
    def call(self, x):
        return raw.sequence_pool(tf.RaggedTensor.from_tensor(x), "sum")


IDS = np.array([[1, 2, 0], [3, 0, 0]])
# The model, its loss and its labels.
WHOLE_STEPS = {
    "late": lambda: (Late(), "mse", normal(2, 2)),
    "raw": lambda: (keras.Sequential([L.Embedding(5, 2), OwnLayer()]), "mse", normal(2, 2)),
}


@pytest.mark.parametrize("case", WHOLE_STEPS)
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.slow
def test_a_step_that_keras_compiles_whole_warns_once_with_the_fix(case, jit, monkeypatch):
    monkeypatch.setattr(mode, "_warn_once", functools.cache(mode._warn_once.__wrapped__))
    model, loss, labels = WHOLE_STEPS[case]()
    model.compile("sgd", loss, jit_compile=jit)  # as "auto" decides with and without a GPU
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = model.fit(IDS, labels, epochs=2, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert sum("Pass `jit_compile=False`" in str(x.message) for x in caught) == jit


@pytest.mark.filterwarnings("error:tfops is working on ragged or masked rows inside")
@pytest.mark.slow
def test_dense_layers_give_no_warning_under_a_callers_xla(monkeypatch):
    monkeypatch.setattr(mode, "_warn_once", functools.cache(mode._warn_once.__wrapped__))
    model, x = keras.Sequential([SpectralNorm(L.Dense(4)), ShuffleChannel(2)]), normal(3, 4)
    expected = model(x)
    assert_close(tf.function(lambda x: model(x), jit_compile=True)(x), expected)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        tf.function(lambda x: SequencePool()(x), jit_compile=True)(X)
