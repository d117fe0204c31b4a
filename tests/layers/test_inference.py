"""What a layer does outside training gives the same results, in tensors of a bounded size."""

import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.helpers import assert_close, flat, rows
from tfops import layers as L

LONG, SHORT = [3000, 0, 5000, 1], [1, 2, 0] * 1500
CONVOLUTIONS = {
    "plain": {"kernel_size": 9},
    "strided": {"kernel_size": 9, "strides": 2, "padding": "valid"},
    "grouped": {"kernel_size": 6, "groups": 2, "padding": "causal"},
    "depthwise": {"kernel_size": 31, "groups": 4, "dilation_rate": 8},
    "dilated": {"kernel_size": 5, "dilation_rate": 512},
    "trainable_padding": {"kernel_size": 9, "padding_trainable": True},
    "widening": {"filters": 12, "kernel_size": 9, "context_start": 2},
}


@pytest.fixture(autouse=True)
def _op_by_op(monkeypatch):
    """Under `--full` too, since these tests read the tensors inside an op."""
    monkeypatch.setattr(tf.config, "functions_run_eagerly", lambda: True)


@pytest.fixture
def gathered(monkeypatch):
    """The size of each gather's result."""
    found, gather = [], tf.gather

    def recording(*arguments, **options):
        found.append(np.size(y := gather(*arguments, **options)))
        return y

    monkeypatch.setattr(tf, "gather", recording)
    return found


@pytest.mark.parametrize("lengths", [LONG, SHORT], ids=["long", "short"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_holds_few_windows_and_keeps_its_rows_apart(name, lengths, gathered):
    layer, x = L.SequenceConv(**{"filters": 4} | CONVOLUTIONS[name]), rows(lengths, 4)
    layer.build(x.shape)
    layer.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in layer.weights])
    first = tf.range(len(x.values))[:, None] < lengths[0]
    expected = layer(x, training=True)
    gathered.clear()
    with tfops.without_xla():
        found = layer(x.with_values(tf.where(first, np.nan, x.values)))
    assert max(gathered) < 1.5 * max(np.size(x.values), np.size(found.values))
    assert_close(found[1:], expected[1:], 1e-4)


def test_a_convolution_traces_for_a_fixed_number_of_steps():
    layer, x = L.SequenceConv(2, 3), rows([3, 1], 4)
    expected = layer(x, training=True)
    assert_close(tf.function(lambda: layer(x)).get_concrete_function()(), expected)


def test_a_grouped_convolution_has_a_gradient_outside_vectorized_map():
    layer, x = L.SequenceConv(4, 3, groups=2), rows([3, 1], 4)
    with tf.GradientTape(persistent=True) as tape:
        expected = layer(x, training=True).values
        found = tf.vectorized_map(lambda y: layer(x.with_values(y)).values, x.values[None])
    assert_close(*(tape.gradient(y, layer.kernel) for y in (found, expected)))


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("pool_type", ["max", "mean"])
def test_a_wide_window_pool_holds_few_windows(pool_type, padding, gathered):
    layer, x = L.SequenceWindowPool(20, 1, padding, pool_type=pool_type), rows(LONG, 4)
    x = x.with_values(tf.tensor_scatter_nd_update(-abs(x.values), [[2999, 0]], [np.nan]))
    found = layer(x)
    assert max(gathered) < 1.5 * np.size(x.values)
    np.testing.assert_allclose(found.values, layer(x, training=True).values, atol=1e-6)


def trees(times):
    """One large star, many small ones, and many empty rows."""
    lengths = np.array([200 * times, *[3] * 20 * times, *[0] * 40 * times])
    x = rows(lengths, 2)
    return x, x.with_values(np.concatenate([np.minimum(np.arange(n) - 1, 0) for n in lengths]))


def edges(parents):
    pairs = tf.stack([parents.values, tf.ragged.range(parents.row_lengths()).values], 1) + 1
    return parents.with_values(pairs)[:, 1:]


SEGMENTED = {
    "conv": lambda x, _: L.SequenceConv(2, 5, padding="valid")(x),
    "masked": lambda x, _: L.SequenceConv(2, 1)(L.SequenceTopK(4)(x)),
    "transpose": lambda x, _: L.SequenceConvTranspose(2, 4, 2)(x),
    "max": lambda x, _: L.SequencePool()(x),
    "mean": lambda x, _: L.SequencePool("mean")(x),
    "softmax": lambda x, _: L.SequenceSoftmax()(x),
    "nest": lambda x, parents: L.SequenceNest()([x, parents]),
    "tree_conv": lambda *tree: L.TreeConv(2, max_depth=3)(list(tree)),
    "tree_edges": lambda x, parents: L.TreeParent()([x[:20], edges(parents)[:20]]),
    "tree_coding": lambda *tree: L.TreeCoding()(list(tree)),
    "tree_pool": lambda *tree: L.TreePool("three_way")(list(tree)),
    "tree_lstm": lambda *tree: L.TreeLSTM(2)(list(tree)),
}


@pytest.mark.parametrize("name", SEGMENTED)
def test_segments_that_are_padded_to_the_longest_stay_linear(name, monkeypatch):
    """That is how tf2onnx writes a segment op."""
    cells = [1]

    def watch(op):
        def recording(x, ids, count):
            cells.append(int(count) * np.unique(ids, return_counts=True)[1].max(initial=1))
            return op(x, ids, count)

        monkeypatch.setattr(tf.math, op.__name__, recording)

    watch(tf.math.unsorted_segment_sum)
    watch(tf.math.unsorted_segment_max)
    if name == "tree_lstm":  # eagerly it has a loop of its own
        upward = tfops.raw._tree.upward
        monkeypatch.setattr(upward, "design", lambda: upward._by_levels(upward._convertibly))
    most = []
    for times in (20, 80):
        batch = trees(times)
        with tfops.without_xla():
            assert np.isfinite(flat(SEGMENTED[name](*batch))).all()
        most.append(max(cells))
    assert most[1] < 5 * most[0]


def test_a_stack_of_tree_layers_links_its_trees_once():
    first, second = L.TreeConv(2), L.TreeParent()

    def stack(x, other, parents):
        return first([x, parents]), second([other, parents])

    x, parents = trees(1)
    specs = [tf.RaggedTensorSpec([None, None, *y.shape[2:]], y.dtype, 1) for y in (x, x, parents)]
    expected, graph = stack(x, x, parents), tf.function(stack).get_concrete_function(*specs)
    assert sum(op.type == "TopKV2" for op in graph.graph.get_operations()) == 1
    for pair in zip(graph(x, x, parents), expected, strict=True):
        assert_close(*pair)
    moved = tf.RaggedTensor.from_row_lengths(x.values, x.row_lengths()[::-1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="one entry for each node"):
        graph(x, moved, parents)
