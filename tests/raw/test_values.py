"""Particular values: Paddle's faults, extremes, and forms of input that the tables leave out."""

import numpy as np
import pytest
import tensorflow as tf

from tests import references
from tests.axes import XLA, added
from tests.helpers import as_list, assert_close, normal, rows
from tfops import raw

# Extreme values are where compiled and plain arithmetic differ.
pytestmark = [
    pytest.mark.usefixtures("xla", "op_by_op"),
    pytest.mark.parametrize("xla", XLA, indirect=True),
]


@pytest.mark.parametrize("iterations", [1, 4])
def test_spectral_norm_returns_its_vectors_and_holds_them_constant(iterations):
    weight, u, v, g = (
        normal(*shape, dtype="float64") for shape in [(4, 6), (4, 1), (6,), (1, 4, 6)]
    )
    variables = [tf.Variable(x) for x in (weight, u, v)]
    with tf.GradientTape() as tape:
        result = raw.spectral_norm(*variables, power_iters=iterations)
    normalised, u, v, sigma = references.spectral_norm(weight, u, v, power_iters=iterations)
    for pair in zip(result, (normalised, u[:, None], v, sigma), strict=True):
        assert_close(*pair, 1e-12)
    gradient, *others = tape.gradient(result.weight, variables, tf.constant(g[0]))
    assert_close(gradient, (g[0] - np.sum(g * normalised) * np.outer(u, v)) / sigma, 1e-12)
    assert others == [None, None]


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.slow
def test_operator_norm_iterates_on_the_map_and_its_adjoint(graph, adaptive):
    def operator(weight, x):
        return weight * x[:, None] + weight[::-1] * x[::-1][:, None]

    weight, u, v = (normal(*shape, dtype="float64") for shape in [(3, 2), (1, 3, 2), (3,)])
    function = tf.function(raw.operator_norm) if graph else raw.operator_norm
    found = function(weight, u[0], 0 * v, operator, power_iters=2, adaptive=adaptive)
    # A zero `v` is stale, so the adaptive form goes on until it converges.
    expected = references.operator_norm(weight, u, v, operator, power_iters=999 if adaptive else 2)
    for pair in zip(found, expected, strict=True):
        assert_close(*map(np.ravel, pair), 1e-9)


@pytest.mark.parametrize(("drift", "iterations"), [(1e-2, 1), (3.0, 999)])
def test_adaptive_iteration_converges_only_after_a_jump(drift, iterations):
    weight = 1e-20 * normal(4, 6, dtype="float64")  # far below `eps`, which is relative here
    left, _, right = np.linalg.svd(weight)
    weight += 1e-20 * drift * normal(4, 6, seed=1)
    found = raw.spectral_norm(weight, left[:, 0], right[0], adaptive=True)
    expected = references.spectral_norm(weight, left[:, 0], right[0], power_iters=iterations, eps=0)
    for pair in zip(found[:3], expected[:3], strict=True):
        assert_close(*pair, 1e-9)


@pytest.mark.parametrize("eps", [0.0, 1e-12])
def test_a_zero_weight_gives_zeros_and_can_converge_later(eps):
    weight = tf.Variable(tf.zeros([2, 2]))
    with tf.GradientTape() as tape:
        result = raw.spectral_norm(weight, [0.6, 0.8], [1.0, 0.0], power_iters=3, eps=eps)
    assert_close(result.weight, np.zeros((2, 2)), 0)
    assert np.isfinite(tape.gradient(result.weight, weight)).all()
    later = raw.spectral_norm([[1.0, 0.0], [0.0, 4.0]], result.u, result.v, power_iters=20)
    assert_close(later.sigma, 4)


@pytest.mark.parametrize(("dtype", "entry"), [("float16", 6e4), ("float32", 1e25)])
def test_spectral_norm_does_not_overflow(dtype, entry):
    result = raw.spectral_norm(np.full((4, 4), entry, dtype), np.ones(4, dtype), np.ones(4, dtype))
    assert_close(result.weight, np.full((4, 4), 0.25))


@added(
    dtype=["float64", "int8", "uint16", "bool", "complex64", "str"],
    data_format=["channels_last", "channels_first"],
    shape=[(1, 6, 2, 1, 6), (2, 6)],
)
def test_shuffle_any_dtype_and_rank(dtype, data_format, shape):
    x = tf.constant((np.abs(normal(*shape, dtype="float64")) * 9 // 2).astype(dtype))
    expected = references.shuffle_channel(x.numpy(), 2, data_format)
    np.testing.assert_array_equal(raw.shuffle_channel(x, 2, data_format=data_format), expected)


def test_shuffle_gradient_is_the_inverse():
    x = tf.Variable(tf.zeros([1, 6, 1, 1]))
    with tf.GradientTape() as tape:
        y = raw.shuffle_channel(x, 2)
    gradient = tape.gradient(y, x, tf.reshape(tf.range(6.0), y.shape))
    assert gradient.numpy().ravel().tolist() == [0, 2, 4, 1, 3, 5]


def test_shuffle_ragged_channels_last():
    x = rows([2, 0, 1], 6)
    expected = [references.shuffle_channel(row, 3) for row in as_list(x)]
    assert_close(raw.shuffle_channel(x, 3, data_format="channels_last"), expected, 0)


def test_a_window_wholly_in_the_past():
    x = tf.ragged.constant([[[1.0], [2.0], [3.0], [4.0]], [[5.0]]], ragged_rank=1)
    result = raw.sequence_conv(x, [[10.0], [1.0]], context_length=2, context_start=-3)
    assert result.to_list() == [[[0], [0], [1], [12]], [[0]]]


def test_a_window_that_ends_at_the_present_is_exactly_causal():
    x, filter = rows([9], 64), normal(3 * 64, 64)
    changed = x.with_values(tf.concat([x.values[:6], tf.fill([3, 64], np.nan)], 0))
    first, second = (
        raw.sequence_conv(y, filter, context_start=-2).values[:6] for y in (x, changed)
    )
    assert_close(first, second, 0)


def test_the_largest_reach_costs_nothing():
    x, filter = rows([3, 2], 2), normal(4, 2)
    options = {"context_length": 2, "context_stride": 2**24, "dilation": 2**23}
    assert_close(
        raw.sequence_conv(x, filter, **options),
        references.sequence_conv(as_list(x), filter, **options),
    )


def test_nested_rows_keep_the_outer_ones():
    inner, filter = rows([2, 0, 3, 1], 2), normal(6, 2)
    nested = tf.RaggedTensor.from_row_splits(inner, [0, 3, 3, 4])
    for function in (
        lambda x: raw.sequence_conv(x, filter, context_stride=2),
        lambda x: raw.sequence_pool(x, "max"),
        lambda x: raw.reshape(x, [-1, 1, 2]),
    ):
        assert_close(function(nested), nested.with_values(function(inner)), 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [("average", 64, 64), ("sum", 2**-4, 2**13), ("sqrt", 2**-4, 2**4.5)],
)
def test_half_precision_pooling_of_a_long_row(dtype, kind, value, expected):
    x = tf.RaggedTensor.from_row_lengths(tf.cast(tf.fill([2**17, 1], float(value)), dtype), [2**17])
    assert_close(raw.sequence_pool(x, kind), tf.cast([[float(expected)]], dtype), 0)


def test_max_keeps_nan_and_infinities_and_shares_ties():
    lists = [[1, np.nan, 2], [-np.inf] * 2, [np.inf, 0], [3, 1, 3]]
    x = tf.ragged.constant(lists, "float32")[..., None]
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        y = raw.sequence_pool(x, "max")
    np.testing.assert_array_equal(y[:, 0], [np.nan, -np.inf, np.inf, 3])
    np.testing.assert_array_equal(tape.gradient(y, x.values)[-5:, 0], [1, 0, 0.5, 0, 0.5])


def test_tree_padding_rows_are_zero_whatever_they_held():
    nodes = tf.Variable([[[1.0], [2.0], [np.nan]]])
    with tf.GradientTape() as tape:
        result = raw.tree_conv(nodes, [[[1, 2], [0, 0]]], [[[[1.0]], [[1.0]], [[1.0]]]])
    assert result.numpy().ravel().tolist() == [3.25, 2, 0]
    assert tape.gradient(result, nodes).numpy().ravel().tolist() == [1, 2.125, 0]


def test_a_long_cycle_is_found():
    parents = tf.ragged.constant([[-1], np.roll(np.arange(1000), 1).tolist()])
    with pytest.raises(tf.errors.InvalidArgumentError, match="tree 1 has a cycle"):
        raw.ragged_tree_conv(rows([1, 1000], 1), parents, tf.ones([1, 3]))


def test_a_node_that_is_its_own_parent_is_found_among_ordered_nodes():
    with pytest.raises(tf.errors.InvalidArgumentError, match="cycle at or above node 1"):
        raw.ragged_tree_conv(rows([3], 1), tf.ragged.constant([[-1, 1, 0]]), tf.ones([1, 3]))


def test_ragged_python_lists_name_the_cause():
    with pytest.raises(TypeError, match=r"`x` must be a `tf.RaggedTensor`.*ragged_rank=1.*a list"):
        raw.sequence_pool([[[1.0]], []], "sum")
    with pytest.raises(TypeError, match=r"`edge_set` must be a tensor or a rectangular array"):
        raw.tree_conv(tf.ones([2, 2, 1]), [[[1, 2]], []], tf.ones([1, 3, 1, 1]))
    with pytest.raises(ValueError, match="ragged_rank=1"):
        raw.sequence_conv(tf.ragged.constant([[[1.0]], []]), tf.ones([3, 1]))


@pytest.mark.slow
def test_too_many_steps_are_refused_before_any_work():
    x = tf.RaggedTensor.from_row_lengths(tf.zeros([2**28 + 1, 0]), [2**28 + 1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"at most 268435456.*268435457"):
        raw.sequence_pool(x, "sum")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([0, -1], (3, None, 6)),
        ([-1, 6], (3, None, 6)),
        ([4, 0, 3], (3, None, 2, 3)),
        ([2, -1], (2, 12)),
        ([-1], (24,)),
    ],
)
def test_reshape_knows_its_kind_when_tracing(shape, expected):
    x = rows([3, 0, 1], 2, 3)
    for function in (raw.reshape, tf.function(raw.reshape)):
        result = function(x, shape)
        assert tuple(result.shape) == expected
        assert_close(result, references.reshape(as_list(x), shape), 0)


def test_reshape_of_an_empty_batch():
    assert tf.function(raw.reshape)(rows([0], 6), [0, -1, 2]).flat_values.shape == (0, 3, 2)
