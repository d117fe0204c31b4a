"""Forward mode gives the derivatives that differences do, alone or around a tape.

A nesting is a word, outermost first, of F for a `ForwardAccumulator` and R for a `GradientTape`.
Each letter takes the derivative along one more direction of the scalar inside it.
"""

import keras
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tensorflow.python.eager import forwardprop

from tests.axes import added, only
from tests.conformance.ops import NORMS, SAMPLES
from tests.helpers import assert_close, flat, normal, rows
from tfops import layers, raw

pytestmark = [pytest.mark.long, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _no_earlier_traces():
    """TensorFlow keeps its traces of forward derivatives for the process, and they break others.

    One made under XLA is used outside it. After 32 traces of an op, the next have unknown shapes.
    """
    forget_traces()
    yield
    forget_traces()


def forget_traces():
    forwardprop._jvp_function_cache.clear()
    forwardprop._TRACE_COUNT.clear()


def along(nesting, function, xs):
    """The derivative of `function(xs)` that the `nesting` spells."""
    if not nesting:
        return tf.reduce_sum(tf.sin(function(xs)))
    tangents = directions(xs, len(nesting))
    if nesting[0] == "F":
        with tf.autodiff.ForwardAccumulator(xs, tangents) as accumulator:
            y = along(nesting[1:], function, xs)
        return accumulator.jvp(y, unconnected_gradients="zero")
    with tf.GradientTape() as tape:
        tape.watch(xs)
        y = along(nesting[1:], function, xs)
    gradients = map(tf.convert_to_tensor, tape.gradient(y, xs))
    return tf.add_n([tf.reduce_sum(g * t) for g, t in zip(gradients, tangents, strict=True)])


def directions(xs, seed):
    return [tf.constant(normal(*x.shape, seed=seed, dtype=x.dtype.name)) for x in xs]


def by_differences(order, function, xs, step=1e-6):
    """The outermost derivative by differences, and the others by tapes, as other tests check."""
    ahead, behind = (
        along(
            "R" * (order - 1),
            function,
            [x + by * t for x, t in zip(xs, directions(xs, order), strict=True)],
        )
        for by in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def of_sources(call):
    leaves, sources = call.leaves(), call.sources()

    def function(xs):
        given = dict(zip(sources, xs, strict=True))
        return call.flat(*(given.get(i, x) for i, x in enumerate(leaves)))

    return function, [leaves[i] for i in sources]


def check(nesting, way, function, xs, holds_vectors=False):
    """Spectral norm holds `u` and `v` constant, which differences don't."""

    def run(xs):
        return along(nesting, function, xs)

    found = (
        run(xs)
        if way == "eager"
        else tf.function(run, autograph=False, jit_compile=way == "xla")(xs)
    )
    order = len(nesting)
    expected = (
        along("R" * order, function, xs) if holds_vectors else by_differences(order, function, xs)
    )
    assert_close(found, expected, 1e-6)


# `Op` treats them all alike, so the default run takes a few with a branch or a loop.
BRANCHING = ("grouped", "max", "max-apart", "three")
LOOPLESS = [call for call in SAMPLES if call.op != "tree_lstm"]


@added(
    call=only(LOOPLESS, lambda call: call.label in BRANCHING),
    way=["graph", *only(["eager"], lambda _: False)],
)
@added(nesting=only(["FR", "F"], lambda x: x == "FR"))
def test_every_op(call, nesting, way):
    check(nesting, way, *of_sources(call), call.op in NORMS)


@added(call=only([x for x in SAMPLES if x.op == "tree_lstm"], lambda _: False), nesting=["FR", "F"])
def test_a_tree_lstm_eagerly(call, nesting):
    """Forward mode can't follow a loop in a graph."""
    check(nesting, "eager", *of_sources(call))


def sample(name):
    return of_sources(next(x for x in SAMPLES if str(x) == name))


@pytest.mark.parametrize("way", ["eager", "graph"])
@pytest.mark.parametrize("nesting", ["FF", "FFR", "FRF"])
def test_two_accumulators_are_refused(nesting, way):
    with pytest.raises(NotImplementedError, match="one `ForwardAccumulator` at a time"):
        check(nesting, way, *sample("sequence_softmax-steps"))


@pytest.mark.parametrize(
    ("name", "nesting", "way"),
    [
        pytest.param("sequence_conv-grouped", "FRR", "eager", marks=pytest.mark.full),
        ("tree_parent-forest", "FRR", "graph"),
        ("sequence_softmax-steps", "RF", "eager"),
        ("sequence_group_norm-halves", "RF", "graph"),
        ("sequence_pool-max", "F", "xla"),
    ],
)
def test_one_accumulator_elsewhere(name, nesting, way):
    check(nesting, way, *sample(name))


AFTER = ("sequence_pool-first", "sequence_softmax-steps", "sequence_window_pool-max-apart")


@added(call=only(LOOPLESS, lambda call: str(call) in AFTER))
def test_a_tangent_that_enters_after_the_op(call):
    function, xs = of_sources(call)

    def gradient(scale):
        return along("R", lambda xs: scale * function(xs), xs)

    @tf.function(autograph=False)
    def forward(scale):
        with tf.autodiff.ForwardAccumulator(scale, tf.ones_like(scale)) as accumulator:
            y = gradient(scale)
        return accumulator.jvp(y)

    expected = (gradient(0.5 + 1e-6) - gradient(0.5 - 1e-6)) / 2e-6
    assert_close(forward(tf.constant(0.5, "float64")), expected, 1e-6)


def test_a_hessian_vector_product_through_a_layer():
    layer = layers.SpectralNorm(keras.layers.Dense(3, dtype="float64"))
    x, tangent = normal(5, 4, dtype="float64"), tf.constant(normal(4, 3, dtype="float64"))
    layer(x)
    kernel = layer.layer.kernel.value

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(layer(x)))
        return tape.gradient(loss, kernel)

    @tf.function(autograph=False)
    def forward_over_reverse():
        with tf.autodiff.ForwardAccumulator(kernel, tangent) as accumulator:
            found = gradient()
        return accumulator.jvp(found)

    with tf.GradientTape() as tape:
        found = gradient()
    assert_close(forward_over_reverse(), tape.gradient(found, kernel, tangent), 1e-9)


ON_ROWS = {
    "conv": lambda x: raw.sequence_conv(x, normal(6, 2, dtype="float64"), context_stride=2),
    "max": lambda x: raw.sequence_pool(x, "max"),
    "window_max": lambda x: raw.sequence_window_pool(x, 3, 2, "same"),
    "window_max_apart": lambda x: raw.sequence_window_pool(x, 2, 3),
    "top_k": lambda x: raw.sequence_top_k(x, 2),
    "softmax": raw.sequence_softmax,
    "tree_parent": lambda x: raw.tree_parent(x, (tf.ragged.range(x.row_lengths()) - 1) // 2),
    "masked": lambda x: layers.SequencePool(dtype="float64")(layers.ToPadded(dtype="float64")(x)),
}


@pytest.mark.parametrize("name", ON_ROWS)
@pytest.mark.full
def test_on_random_rows_with_ties_a_graph_s_tangent_agrees_with_the_gradient(name):
    def function(splits):
        return lambda xs: flat(ON_ROWS[name](tf.RaggedTensor.from_row_splits(xs[0], splits)))

    @tf.function(
        input_signature=[tf.TensorSpec([None, 2], "float64")] * 2
        + [tf.TensorSpec([None], "int64")],
        autograph=False,
    )
    def forward(x, tangent, splits):
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            y = along("", function(splits), [x])
        return accumulator.jvp(y)

    @settings(
        max_examples=15, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )
    @given(st.lists(st.integers(0, 7), max_size=5))
    def agree(lengths):
        x = tf.round(rows(lengths, 2, dtype="float64"))
        expected = along("R", function(x.row_splits), [x.values])
        assert_close(forward(x.values, *directions([x.values], 1), x.row_splits), expected, 1e-9)

    agree()
