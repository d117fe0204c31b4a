"""Grouped convolution, window and k-max pooling, softmax, expansion and positions."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests import references
from tests.axes import XLA, added
from tests.forked import run_forked
from tests.helpers import as_list, assert_close, assert_like_each_row, normal, rows
from tfops import layers, raw, without_xla

pytestmark = pytest.mark.usefixtures("op_by_op")

LENGTHS = [5, 0, 1, 12, 2, 7, 6]
ALONE = {
    "grouped": lambda: layers.SequenceConv(4, 2, groups=2, strides=2),
    "windows": lambda: layers.SequenceWindowPool(3, 2, "same"),
    "top_k": lambda: layers.SequenceTopK(2),
    "softmax": layers.SequenceSoftmax,
    "positions": layers.SequencePositions,
}


@pytest.mark.parametrize(("groups", "filters"), [(2, 4), (3, 3), (6, 6), (6, 12)])
@pytest.mark.parametrize(
    "options", [{"padding": "same", "strides": 2}, {"padding": "causal", "dilation_rate": 2}]
)
@pytest.mark.slow
def test_groups_equal_conv1d_on_each_row(groups, filters, options):
    ours, theirs = (
        kind(filters, 3, groups=groups, **options) for kind in (layers.SequenceConv, L.Conv1D)
    )
    ours.build((None, None, 6)), theirs.build((None, None, 6))
    ours.set_weights(theirs.get_weights())
    assert_like_each_row(ours, theirs, rows([5, 0, 1], 6))


@pytest.mark.parametrize("groups", [2, 6])
def test_groups_over_several_blocks_keep_nan_to_itself(groups):
    x, filter = rows([700, 0, 900], 6), normal(3 * 6 // groups, 6)
    expected = references.sequence_conv(as_list(x), filter, groups=groups)
    x = x.with_values(tf.where(np.arange(6) == 0, np.nan, x.values))
    found = raw.sequence_conv(x, filter, groups=groups)
    assert_close(found.values[:, 6 // groups :], np.concatenate(expected)[:, 6 // groups :])


@pytest.mark.parametrize(
    ("kind", "dense"), [("max", L.MaxPooling1D), ("average", L.AveragePooling1D)]
)
@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "strides"), [(1, 1), (2, None), (3, 1), (3, 2), (2, 3), (5, 2)])
@pytest.mark.slow
def test_window_pool_equals_keras_on_each_row_with_ties(kind, dense, padding, size, strides):
    x = tf.round(rows(LENGTHS, 3))
    ours = layers.SequenceWindowPool(size, strides, padding, pool_type=kind)
    shortest = size if padding == "valid" else 1
    assert_like_each_row(ours, dense(size, strides, padding), x, shortest)


@pytest.mark.slow
def test_a_compiled_maximum_finds_its_winners_after_a_shorter_window():
    """In a fresh process, since XLA's fault depends on the first window that it meets."""
    script = """
import numpy as np, tensorflow as tf, tfops
x = tf.random.normal([25, 4], seed=0)
for size in 3, 4, 9:
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tfops.raw.sequence_window_pool(tf.RaggedTensor.from_tensor(x[None]), size, 1).values
        expected = tf.nn.max_pool1d(x[None], size, 1, "VALID")
    np.testing.assert_array_equal(tape.gradient(y, x), tape.gradient(expected, x))
"""
    run_forked("-c", script, TFOPS_XLA="1")


@added(length=[3000, 4], xla=XLA)
def test_a_maximum_shows_nan_and_minus_infinity(length, xla):
    values = np.full((length, 2), -np.inf, "float32")
    values[[0, 3], 1] = np.nan
    x = tf.RaggedTensor.from_row_lengths(values, [length])
    with without_xla():  # which pools by gathers
        portable = raw.sequence_window_pool(x).values[:2]
    for found in (raw.sequence_window_pool(x).values[:2], portable, raw.sequence_top_k(x, 2)[0]):
        np.testing.assert_array_equal(found, [[-np.inf, np.nan]] * 2)


def pooled_and_gradient(x, *window, **options):
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        y = raw.sequence_window_pool(x, *window, **options).values
    return y, tape.gradient(y, x.values)


@pytest.mark.parametrize("way", [contextlib.nullcontext, without_xla], ids=["packed", "gathered"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([-np.inf] * 3, [2, 1, 0]),
        ([np.finfo("float32").min, 0, np.finfo("float32").min], [0, 3, 0]),
        ([1, np.nan, np.inf, np.nan], [0, 3, 0, 1]),
    ],
)
def test_the_first_maximum_gets_the_gradient_and_nan_is_the_largest(row, expected, way):
    with way():
        x = tf.ragged.constant([row], "float32")[..., None]
        assert_close(pooled_and_gradient(x, 3, 1, "same")[1][:, 0], expected, 0)


@pytest.mark.parametrize(
    ("pool_type", "window", "dtype"),
    [
        ("max", (3, 1, "same"), "float32"),
        ("max", (4, 2, "same"), "float64"),
        ("max", (2, 2, "valid"), "float16"),
        ("average", (3, 2, "same"), "float32"),
    ],
)
def test_the_two_window_algorithms_agree_on_extreme_values(pool_type, window, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    extremes = [-np.inf, np.inf, np.nan] + [limits.min, limits.max] * (pool_type == "max")
    for choices in [*([x, 0, 1] for x in extremes), [*extremes, 0, -1]]:
        values = rng.choice(choices, (sum(LENGTHS), 16)).astype(dtype)
        x = tf.RaggedTensor.from_row_lengths(values, LENGTHS)
        packed = pooled_and_gradient(x, *window, pool_type=pool_type)
        with without_xla():
            gathered = pooled_and_gradient(x, *window, pool_type=pool_type)
        for pair in zip(packed, gathered, strict=True):
            np.testing.assert_allclose(*pair, rtol=0 if pool_type == "max" else 1e-6)


@pytest.mark.parametrize("lengths", [LENGTHS, [2000, *[0, 1, 3] * 50]], ids=["even", "lopsided"])
def test_top_k_keeps_the_order_and_the_earlier_of_equals(lengths):
    x = tf.round(rows(lengths, 3))
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        found = raw.sequence_top_k(x, 2, pad_value=9.0)
    assert_close(found, references.sequence_top_k(as_list(x), 2, 9.0), 0)
    chosen = [np.argsort(np.argsort(-row, 0, kind="stable"), 0) < 2 for row in as_list(x)]
    assert_close(tape.gradient(found, x.values), np.concatenate(chosen), 0)


def test_softmax_of_huge_values_and_of_a_long_row():
    x = tf.ragged.constant([[1e30, 0.0, 1e30], [-1e30], [-np.inf, 0.0]])
    assert raw.sequence_softmax(x).to_list() == [[0.5, 0, 0.5], [1], [0, 1]]
    x = rows([1_000_000], 1)
    [expected] = references.sequence_softmax([x.values.numpy().astype("float64")])
    np.testing.assert_allclose(raw.sequence_softmax(x).values, expected, rtol=1e-5)


def test_mean_is_average():
    x = rows(LENGTHS, 2)
    assert_close(layers.SequencePool("mean")(x), references.sequence_pool(as_list(x), "average"))


@pytest.mark.parametrize("name", ALONE)
def test_nested_rows(name):
    layer, x = ALONE[name](), rows(LENGTHS, 4)
    found = layer(tf.RaggedTensor.from_row_lengths(x, [3, 0, 4]))
    assert found.row_lengths().numpy().tolist() == [3, 0, 4]
    assert_close(found.values, layer(x), 0)


@pytest.mark.parametrize("name", ["windows", "top_k", "softmax"])
def test_several_axes_of_features(name):
    x = rows(LENGTHS, 2, 3)
    found, expected = ALONE[name]()(x), ALONE[name]()(raw.reshape(x, [0, 6]))
    found, expected = (getattr(y, "values", y) for y in (found, expected))
    assert_close(found, np.reshape(expected, (*expected.shape[:-1], 2, 3)), 0)


def test_expand_undoes_the_pooling_of_nested_rows():
    x = tf.ragged.constant([[[[1.0], [3.0]], []], [], [[[5.0]]]], ragged_rank=2)
    found = layers.SequenceExpand()([layers.SequencePool()(x), x])
    assert found.to_list() == [[[[3], [3]], []], [], [[[5]]]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows and steps of the outer rows"):
        layers.SequenceExpand()([rows([1, 1, 1], 1), x])


def test_positions_skip_masked_steps_and_keep_the_mask():
    found = layers.SequencePositions()(L.Embedding(3, 2, mask_zero=True)(np.array([[0, 1, 0, 2]])))
    assert found.numpy().tolist() == [[0, 0, 0, 1]]
    assert found._keras_mask.numpy().tolist() == [[False, True, False, True]]


def test_nest_refuses_to_join_the_words_of_a_pair_and_explains_none():
    pieces, nest = tf.constant([[9, 1, 9, 2, 3]]), tfops.layers.SequenceNest()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"pair of texts.*row 0 has the id 0"):
        nest([pieces, tf.constant([[-1, 0, -1, 0, 1]])])
    assert nest([pieces, tf.constant([[-1, 0, -1, 1, 2]])]).to_list() == [[[1], [2], [3]]]
    for ids in ([[None, 0, None, 1, 2]], np.array([[None, 0, None, 1, 2]])):
        with pytest.raises(TypeError, match="put -1 where a tokenizer gives None"):
            nest([pieces, ids])


def test_expand_calls_its_inputs_by_the_layers_names():
    message = "`per_row` must have one entry for each row of `steps`"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tfops.layers.SequenceExpand()([tf.ones([3, 1]), rows([1, 2], 1)])
