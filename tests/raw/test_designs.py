"""Where an op has several designs, each gives the reference's results."""

import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests import references
from tests.helpers import as_list, assert_close, normal, rows
from tfops import raw
from tfops.raw._conv import conv
from tfops.raw._conv.gathered import BY_OUTPUTS, BY_STEPS
from tfops.raw._conv.lean import LEAN
from tfops.raw._conv.native import in_column

pytestmark = pytest.mark.usefixtures("op_by_op")

LENGTHS = [0, 1, 700, 0, 0, 2, 31, 16, 1500, 5, 0]  # enough for a column of several pieces
WINDOWS = [
    {"context_length": 1},
    {"context_length": 4, "padding": "same"},
    {"context_length": 4, "padding": "same", "context_stride": 4},
    {"context_length": 17, "padding": "same", "context_stride": 3},
    {"context_length": 17, "padding": "valid", "context_stride": 5},
    {"context_length": 5, "context_start": -4, "context_stride": 2},
    {"context_length": 3, "context_start": -16, "dilation": 8},
    {"context_length": 4, "padding": "same", "dilation": 2},
    {"context_length": 3, "padding": "valid", "dilation": 3},
    {"context_length": 10, "padding": 3, "context_stride": 5},
    {"context_length": 3, "padding": 4, "dilation": 2},
    {"context_length": 6, "context_start": -1, "context_stride": 2},
]
# The features, the filters and the groups.
WIDTHS = {"narrowing": (12, 1, 1), "depthwise": (3, 6, 3)}


def label(window):
    return "-".join(map(str, window.values()))


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("window", WINDOWS, ids=label)
def test_the_designs_of_a_convolution_agree(window, widths, monkeypatch):
    features, filters, groups = WIDTHS[widths]
    x = rows(LENGTHS, features)
    filter = tf.constant(normal(window["context_length"] * features // groups, filters))

    def step(design, x):
        monkeypatch.setattr(conv, "design", lambda *_: design)
        with tf.GradientTape() as tape:
            tape.watch([x.values, filter])
            y = raw.sequence_conv(x, filter, groups=groups, **window)
        return y, *tape.gradient(y.values, [x.values, filter], tf.constant(normal(*y.values.shape)))

    expected = references.sequence_conv(as_list(x), filter.numpy(), groups=groups, **window)
    _, d_x, d_filter = step(BY_OUTPUTS, x)
    unread = tf.reduce_all(d_x == 0, 1, keepdims=True)
    spoiled = x.with_values(tf.where(unread, np.nan, x.values))
    # The long rows have every neighbour, and every window that runs over a row's end.
    long = tf.gather(x.row_lengths(), x.value_rowids())[:, None] > 100
    infected = x.with_values(tf.where(long, np.nan, x.values))
    short = np.flatnonzero(np.less(LENGTHS, 100))
    for design in (BY_OUTPUTS, BY_STEPS, in_column, LEAN):
        y, *gradients = step(design, spoiled)
        assert_close(y, expected)
        assert_close(gradients[0], d_x)
        assert_close(gradients[1] / 50, d_filter / 50)  # sums of about 50 squared terms
        assert_close(tf.gather(step(design, infected)[0], short), [expected[i] for i in short])


@pytest.mark.parametrize(("features", "filters", "size"), [(64, 64, 3), (8, 64, 3), (4, 8, 9)])
def test_a_graph_does_no_work_for_a_gradient_that_nobody_asked_for(features, filters, size):
    filter = tf.constant(normal(size * features, filters))

    def products(wanted):
        @tf.function(input_signature=[tf.RaggedTensorSpec([None, None, features], ragged_rank=1)])
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch([x.values, filter])
                y = raw.sequence_conv(x, filter, context_length=size).values
            return y, tape.gradient(y, [[x.values, filter][i] for i in wanted], y)

        needed, pending = set(), [x.op for x in step.get_concrete_function().outputs]
        while pending:
            needed.add(op := pending.pop())
            pending += {*(x.op for x in op.inputs), *op.control_inputs} - needed
        return sum(op.type.startswith(("MatMul", "Conv2D")) for op in needed)

    assert [products(wanted) for wanted in ([0], [1], [0, 1])] == [2, 2, 3]


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("lengths", [LENGTHS, [3000, *[1] * 20]], ids=["mixed", "lopsided"])
def test_top_k_on_long_rows_keeps_the_first_of_equals(lengths, k):
    x = rows(lengths, 3)
    x = x.with_values(tf.round(x.values * [1.0, 2.0, 100.0]))
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        y = raw.sequence_top_k(x, k)
    assert_close(y, references.sequence_top_k(as_list(x), k), 0)
    ranks = [np.argsort(np.argsort(-row, 0, kind="stable"), 0) for row in as_list(x)]
    assert_close(tape.gradient(y, x.values), np.concatenate(ranks) < k, 0)


@pytest.mark.parametrize("coefficients", ["paddle", "paper"])
def test_the_deepest_tree_convolution_is_right_and_its_graph_no_larger(coefficients):
    x, filter = rows([70, 3], 2, dtype="float64"), normal(2, 3, 2, dtype="float64")
    parents = tf.ragged.constant([[-1, 0, 0, *range(2, 69)], [-1, 0, 0]])
    options = {"filter": filter, "coefficients": coefficients}
    expected = references.ragged_tree_conv(as_list(x), as_list(parents), max_depth=64, **options)
    assert_close(raw.ragged_tree_conv(x, parents, max_depth=64, **options), expected, 1e-10)

    def size(depth):
        function = tf.function(
            lambda x: raw.ragged_tree_conv(x, parents, max_depth=depth, **options)
        )
        return len(function.get_concrete_function(x).graph.get_operations())

    assert size(64) == size(4)


def test_a_tree_convolution_with_few_outputs_keeps_an_infinity():
    x = tf.ragged.constant([[[1.0] * 8, [1.0] * 8, [np.inf] * 8]], ragged_rank=1)
    y = raw.ragged_tree_conv(x, tf.ragged.constant([[-1, 0, 0]]), tf.ones([8, 3, 1]))
    assert y.values[1:, 0].numpy().tolist() == [8, np.inf]


TRACED = {
    "mean": lambda x: raw.sequence_pool(x, "mean"),
    "max": lambda x: raw.sequence_pool(x, "max"),
    "softmax": lambda x: raw.sequence_softmax(x).values,
    "top_k": lambda x: raw.sequence_top_k(x, 2),
    "narrow_conv": lambda x: raw.sequence_conv(x, tf.ones([21, 2]), context_length=7).values,
}


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.slow
def test_a_graph_that_was_traced_without_xla_can_be_compiled_later(name):
    x = rows([0, 200, 3, 150], 3)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            y = TRACED[name](x)
        return y, tape.gradient(y, x.values, y)

    spec = tf.RaggedTensorSpec([None, None, 3], ragged_rank=1)
    with tfops.without_xla():
        traced = tf.function(step).get_concrete_function(spec)
    for pair in zip(tf.function(lambda x: traced(x), jit_compile=True)(x), step(x), strict=True):
        assert_close(*pair, 1e-4)


def test_a_graph_that_was_traced_for_a_cpu_refuses_to_be_compiled_later():
    traced = tf.function(TRACED["mean"]).get_concrete_function(x := rows([2, 3], 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported operations"):
        tf.function(lambda x: traced(x), jit_compile=True)(x)
