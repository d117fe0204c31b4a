"""Every entry of the table of Keras's layers in `docs/keras-layers.md`."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.helpers import ROOT, as_list, assert_close, rows
from tfops import check_rows
from tfops.layers import OnPadded, PerStep, SequencePool, ToPadded

pytestmark = pytest.mark.usefixtures("op_by_op")

X = rows([3, 1, 5], 4)
IDS = X.with_values(tf.range(9) % 8)
WORDS = X.with_values(tf.constant(list("abcabcabc")))


def once(layer, x):
    return layer(x)


def pair(layer, x):
    return layer([x, x])


def with_unmasked(layer, x):
    return layer([x, keras.ops.tanh(x)])


def twice(layer, x):
    return layer(x, x)


def operator(function):
    return lambda: None, lambda _, x: function(x)


# The entry: how to make the layer, how to call it, and on what if not on `X`.
ENTRIES = {
    "Embedding": (lambda: L.Embedding(8, 2), once, IDS),
    "StringLookup": (lambda: L.StringLookup(vocabulary=["a", "b"]), once, WORDS),
    "Add": (L.Add, with_unmasked),
    "Subtract": (L.Subtract, with_unmasked),
    "Concatenate": (L.Concatenate, with_unmasked),
    "Multiply": (L.Multiply, with_unmasked),
    "Maximum": (L.Maximum, with_unmasked),
    "Dot": (lambda: L.Dot(-1), pair),
    "x + y": operator(lambda x: x + x),
    "x * y": operator(lambda x: x * x),
    "x[:, 1:]": operator(lambda x: x[:, 1:]),
    **{
        f'"{name}"': (lambda name=name: L.Activation(name), once)
        for name in ("relu", "tanh", "sigmoid", "gelu", "softmax", "log_softmax")
    },
    "Dense": (lambda: L.Dense(2), once),
    "Dropout": (lambda: L.Dropout(0.5), once),
    "LayerNormalization": (L.LayerNormalization, once),
    "BatchNormalization": (L.BatchNormalization, once),
    "LSTM": (lambda: L.LSTM(2, return_sequences=True), once),
    "GRU": (lambda: L.GRU(2, return_sequences=True), once),
    "Bidirectional": (lambda: L.Bidirectional(L.SimpleRNN(2, return_sequences=True)), once),
    "MultiHeadAttention": (lambda: L.MultiHeadAttention(1, 2), twice),
    "Attention": (L.Attention, pair),
    "Conv1D": (lambda: L.Conv1D(2, 3, padding="same", bias_initializer="ones"), once),
    "MaxPooling1D": (lambda: L.MaxPooling1D(2, 1, "same"), once),
    "AveragePooling1D": (lambda: L.AveragePooling1D(2, 1, "same"), once),
    "SpatialDropout1D": (lambda: L.SpatialDropout1D(0.5), once),
    "ZeroPadding1D": (L.ZeroPadding1D, once),
    "Reshape": (lambda: L.Reshape((-1, 2)), once),
}


def table():
    """For each name, what the page says of it on ragged rows and on padded ones."""
    page = (ROOT / "docs" / "keras-layers.md").read_text(encoding="utf-8")
    cells = [line.split(" | ") for line in page.splitlines() if line.startswith("| `")]
    return {name: said for names, *said in cells for name in re.findall("`(.+?)`", names)}


TABLE = table()


def named(*starts):
    found = [name for name, said in TABLE.items() if any(x.startswith(starts) for x in said)]
    assert found
    return found


def entry(name):
    make, call, x = (*ENTRIES[name], X)[:3]
    return make(), call, x


def each_row(layer, call, x):
    return [np.asarray(call(layer, tf.constant(row[None]))[0]) for row in as_list(x)]


def test_every_entry_is_run():
    assert TABLE.keys() == ENTRIES.keys()


@pytest.mark.parametrize("name", named("Works as is", "Right as is"))
def test_works_as_is(name):
    layer, call, x = entry(name)
    assert_close(call(layer, x), each_row(layer, call, x))


def test_batch_normalization_takes_its_statistics_over_the_steps():
    found = L.BatchNormalization()(X, training=True).values
    assert_close(found, L.BatchNormalization()(X.values, training=True))


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [(kind, name) for kind in (PerStep, OnPadded) for name in named(f"Needs `{kind.__name__}`")],
)
@pytest.mark.slow
def test_needs_a_wrapper(wrapper, name):
    layer, call, x = entry(name)
    with pytest.raises(Exception, match=r"(?i)ragged"):
        call(lambda *inputs: entry(name)[0](*inputs, training=True), x)
    found = call(wrapper(layer), x)
    if wrapper is PerStep:
        assert_close(found, x.with_values(call(layer, x.values)))
    else:
        assert_close(found, each_row(layer, call, x))


@pytest.mark.parametrize("name", named("Use `RaggedReshape`"))
def test_mixes_ragged_rows(name):
    layer, call, x = entry(name)
    found = call(layer, x)
    assert [len(row) for row in found] != [len(y) for y in each_row(layer, call, x)]


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
@pytest.mark.parametrize("name", [*named("Loses the mask"), "LSTM"])
@pytest.mark.slow
def test_loses_the_mask_and_is_refused(name):
    layer, call, x = entry(name)
    if name == "LSTM" and layer.supports_masking:
        pytest.skip(f"Keras {keras.__version__} passes the mask on")
    inputs = keras.Input((None, 4), ragged=True)
    model = keras.Model(inputs, SequencePool()(call(layer, ToPadded()(inputs))))
    with pytest.raises(ValueError, match="must keep the mask"):
        model(x)


@pytest.mark.parametrize("name", [x for x in named("Keeps the mask") if len(ENTRIES[x]) == 2])
def test_keeps_the_mask(name):
    layer, call, x = entry(name)
    assert (getattr(call(layer, ToPadded()(x)), "_keras_mask", None) is None) == (name == "Dot")


@pytest.mark.parametrize(
    ("name", "cure"),
    [("Dense", "wrap it in `PerStep`"), ("LSTM", "`OnPadded`"), ("Conv1D", "use `SequenceConv`")],
)
def test_check_rows_names_what_a_bare_layer_needs(name, cure):
    layer, inputs = entry(name)[0], keras.Input((None, 4), ragged=True)
    with pytest.raises(ValueError, match=f"{cure}.*Received: the {name} `{layer.name}`"):
        check_rows(keras.Model(inputs, layer(inputs)), X)


def test_a_layer_that_is_called_with_and_without_a_wrapper_is_saved_once(tmp_path):
    x, dense = keras.Input((None, 4), ragged=True), L.Dense(4)
    model = keras.Model(x, dense(SequencePool()(PerStep(dense)(x))))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == 2
    assert_close(loaded(rows([2, 1], 4)), model(rows([2, 1], 4)))


def test_a_wrapper_is_named_after_its_layer():
    dense, lstm = L.Dense(4, name="scores"), L.LSTM(2, name="reader")
    wrappers = [*map(PerStep, [dense, dense]), OnPadded(lstm)]
    names = ["per_step_scores", "per_step_scores_again_1", "on_padded_reader"]
    assert [x.name for x in wrappers] == names
