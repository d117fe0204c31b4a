"""The recipes of `docs/porting.md`. Paddle's side is recorded; PyTorch's is its definition."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import references
from tests.helpers import as_list, assert_close, normal, rows
from tests.raw.test_paddle import CASES
from tfops import layers, raw

pytestmark = pytest.mark.usefixtures("op_by_op")


def recorded(op, keep=lambda case: True, every=1):
    names = [name for name, case in CASES.items() if name.startswith(op) and keep(case)]
    assert names
    return pytest.mark.parametrize("case", [pytest.param(CASES[x], id=x) for x in names[::every]])


def ragged(case):
    return tf.RaggedTensor.from_row_splits(case["x"], case["row_splits"])


def ported(layer, inputs, *weights):
    layer(inputs)
    getattr(layer, "layer", layer).set_weights(weights)
    return layer(inputs)


@recorded("sequence_conv", lambda case: "padding_data" not in case, every=5)
def test_paddle_sequence_conv(case):
    size, filters = case["context_length"], case["filter"].shape[1]
    layer = layers.SequenceConv(filters, size, context_start=case["context_start"], use_bias=False)
    found = ported(layer, ragged(case), case["filter"].reshape(size, -1, filters))
    assert_close(found.values, case["out"])


@recorded(
    "sequence_conv",
    lambda x: "padding_data" not in x and x["context_start"] == -(x["context_length"] // 2),
    every=5,
)
def test_paddle_sequence_conv_pool(case):
    size, filters = case["context_length"], case["filter"].shape[1]
    layer = layers.SequenceConvPool(filters, size, context_start=-(size // 2), activation="sigmoid")
    bias = normal(filters)
    found = ported(layer, ragged(case), case["filter"].reshape(size, -1, filters), bias)
    activated = np.split(1 / (1 + np.exp(-case["out"] - bias)), case["row_splits"][1:-1])
    assert_close(found, references.sequence_pool(activated, "max"))


@recorded("sequence_pool")
def test_paddle_sequence_pool(case):
    x, layer = ragged(case), layers.SequencePool(case["pool_type"], pad_value=7.0)
    empty = x.row_lengths().numpy()[:, None] == 0
    assert empty.any()
    assert_close(layer(x), np.where(empty, 7, case["out"]))


@recorded("tree_conv", every=2)
@pytest.mark.slow
def test_paddle_tree_conv(case):
    units, filters = case["filter"].shape[2:]
    layer = layers.TreeConv(units, filters, max_depth=case["max_depth"], activation="tanh")
    inputs, bias = [case["nodes_vector"], case["edge_set"]], normal(filters)
    found = ported(layer, inputs, case["filter"], np.broadcast_to(bias, [units, filters]))
    real = np.arange(found.shape[1]) <= (case["edge_set"][:, :, 0] > 0).sum(1)[:, None]
    assert_close(found[real], np.tanh(case["out"] + bias)[real])


def test_paddle_tree_defaults_and_a_bias_for_each_place():
    case = CASES["tree_conv/0"]
    inputs, filter, out = [case["nodes_vector"], case["edge_set"]], case["filter"], case["out"]
    layer = layers.TreeConv(filter.shape[2], num_filters=1, activation="tanh", use_bias=False)
    assert_close(ported(layer, inputs, filter[..., :1]), np.tanh(out[..., :1]))
    bias = normal(*out.shape[1:], dtype=out.dtype)
    assert_close(raw.tree_conv(*inputs, filter) + bias, out + bias)


@recorded("shuffle_channel")
def test_paddle_and_pytorch_shuffle(case):
    layer = layers.ShuffleChannel(case["group"], data_format="channels_first")
    assert_close(layer(case["x"]), case["out"])


@recorded("reshape", lambda case: "row_splits" not in case)
def test_paddle_reshape(case):
    assert_close(raw.reshape(case["x"], case["shape"]), case["out"], 0)


def test_paddle_reshape_of_each_step():
    x = rows([2, 0, 1], 6)
    assert_close(layers.RaggedReshape((-1, 2))(x), references.reshape(as_list(x), [0, -1, 2]))


@pytest.mark.parametrize(("dim", "axis"), [(0, None), (0, -1), (1, -2)])
def test_dim_becomes_the_same_axis_of_the_new_layout(dim, axis):
    weight = normal(5, 4, 3, 2)

    def sigma(axis):
        layer = layers.SpectralNorm(keras.layers.Conv2D(5, (3, 2), use_bias=False), axis=axis)
        ported(layer, normal(1, 3, 3, 4), weight.transpose(2, 3, 1, 0))
        return float(layer.sigma["kernel"])

    expected = np.linalg.norm(references.as_matrix(weight, dim), 2)
    assert sigma(axis) == pytest.approx(expected, rel=1e-4)
    assert sigma(dim) != pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dense_weight_has_one_sigma(axis):
    weight, x = normal(3, 4), normal(2, 4)  # PyTorch's [out, in]
    layer = layers.SpectralNorm(keras.layers.Dense(3, use_bias=False), axis=axis)
    assert_close(ported(layer, x, weight.T), x @ weight.T / np.linalg.norm(weight, 2))


@pytest.mark.parametrize(
    ("zeros", "stride", "dilation", "placing"),
    [(0, 2, 1, {"padding": "valid"}), (0, 1, 2, {"padding": "valid"})]
    + [(1, stride, 1, {"context_start": -1}) for stride in (1, 2)],
)
def test_pytorch_conv1d(zeros, stride, dilation, placing):
    weight, x = normal(5, 2, 3), rows([8, 5], 2)  # [out, in, size]

    def conv1d(row):
        row = np.pad(row, [(zeros, zeros), (0, 0)])
        firsts = range(0, len(row) - 2 * dilation, stride)
        return np.array([np.einsum("oik,ki->o", weight, row[t::dilation][:3]) for t in firsts])

    layer = layers.SequenceConv(
        5, 3, strides=stride, dilation_rate=dilation, use_bias=False, **placing
    )
    assert_close(ported(layer, x, weight.transpose(2, 1, 0)), list(map(conv1d, as_list(x))))
