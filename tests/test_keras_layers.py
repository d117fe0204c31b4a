"""Every entry of the tables of Keras's layers in `docs/keras-layers.md`."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.helpers import ROOT, as_list, assert_close, rows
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
    "Subtract": (L.Subtract, pair),
    "Concatenate": (L.Concatenate, with_unmasked),
    "Multiply": (L.Multiply, with_unmasked),
    "Maximum": (L.Maximum, pair),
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
    "Reshape": (lambda: L.Reshape((-1, 2)), once),
}


def table():
    page = (ROOT / "docs" / "keras-layers.md").read_text(encoding="utf-8")
    cells = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| ")]
    cells = [x for x in cells if len(x[0]) < 40]  # not the table of what `OnPadded` runs
    found = {verdict.strip(): re.findall("`(.+?)`", names) for verdict, names in cells}
    return {verdict: names for verdict, names in found.items() if names}


TABLE = table()


def entry(name):
    make, call, x = (*ENTRIES[name], X)[:3]
    return make(), call, x


def each_row(layer, call, x):
    return [np.asarray(call(layer, tf.constant(row[None]))[0]) for row in as_list(x)]


def test_every_entry_is_run():
    assert len(TABLE) == 6
    assert {name for names in TABLE.values() for name in names} == set(ENTRIES)


@pytest.mark.parametrize("name", TABLE["Works as is"] + TABLE["Right, but slow without `PerStep`"])
def test_works_as_is(name):
    layer, call, x = entry(name)
    assert_close(call(layer, x), each_row(layer, call, x))


def test_batch_normalization_takes_its_statistics_over_the_steps():
    found = L.BatchNormalization()(X, training=True).values
    assert_close(found, L.BatchNormalization()(X.values, training=True))


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [(kind, name) for kind in (PerStep, OnPadded) for name in TABLE[f"Needs `{kind.__name__}`"]],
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


@pytest.mark.parametrize("name", TABLE["Needs `RaggedReshape` in its place"])
def test_mixes_ragged_rows(name):
    layer, call, x = entry(name)
    found = call(layer, x)
    assert [len(row) for row in found] != [len(y) for y in each_row(layer, call, x)]


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
@pytest.mark.parametrize("name", TABLE["Loses the mask"])
@pytest.mark.slow
def test_loses_the_mask_and_is_refused(name):
    layer, call, x = entry(name)
    if name == "LSTM" and layer.supports_masking:
        pytest.skip(f"Keras {keras.__version__} passes the mask on")
    inputs = keras.Input((None, 4), ragged=True)
    model = keras.Model(inputs, SequencePool()(call(layer, ToPadded()(inputs))))
    with pytest.raises(ValueError, match="must keep the mask"):
        model(x)
