"""Forward mode gives the derivatives that differences do, nested in any order with tapes.

A nesting is a word, outermost first, of F for a `ForwardAccumulator` and R for a `GradientTape`.
Each letter takes the derivative along one more direction of the scalar inside it.
"""

import itertools
import traceback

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

pytestmark = pytest.mark.slow
NESTINGS = ["".join(x) for n in (1, 2, 3) for x in itertools.product("FR", repeat=n) if "F" in x]
NESTINGS.remove("RFF")  # which TensorFlow gets wrong for its own ops too
ORDER = {x: i for i, x in enumerate(["FR", *(x for x in NESTINGS if x != "FR")])}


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


# `Op` treats them all alike, so the default run takes those with a branch for forward mode.
OWN_BRANCH = ("first", "centred", "grouped", "max", "max-apart", "three", "steps", "edges")


@added(
    call=only(SAMPLES, lambda call: call.label in OWN_BRANCH),
    way=["graph", *only(["eager", "xla"], lambda _: False)],
)
@added(nesting=only(ORDER, lambda x: x == "FR"))
def test_every_op(call, nesting, way):
    if call.op == "tree_lstm" and way != "eager":
        pytest.skip("Forward mode can't follow a loop in a graph.")
    try:
        check(nesting, way, *of_sources(call), call.op in NORMS)
    except LookupError as error:
        if not is_a_fault_of_tensorflow(error, nesting, way):
            raise
        pytest.xfail("TensorFlow raises this for its own ops too.")


def is_a_fault_of_tensorflow(error, nesting, way):
    if isinstance(error, IndexError):  # at an op with no float output, such as a comparison
        in_tensorflow = traceback.extract_tb(error.__traceback__)[-1].name == "_backward_function"
        return in_tensorflow and nesting.count("F") > 1 and way != "eager"
    return "XlaDynamicUpdateSlice" in str(error) and len(nesting) > 1 and way == "xla"


@pytest.mark.parametrize(
    ("nesting", "way", "function"),
    [
        ("FF", "graph", lambda xs: tf.where(tf.equal(xs[0], 0), xs[0], xs[0] ** 2)),
        ("FR", "xla", lambda xs: tf.slice(xs[0], [1], [2])),
    ],
    ids=["comparison", "slice"],
)
def test_tensorflow_has_those_faults_without_tfops(nesting, way, function):
    with pytest.raises(LookupError) as raised:
        check(nesting, way, function, [tf.constant(normal(4, dtype="float64"))])
    assert is_a_fault_of_tensorflow(raised.value, nesting, way)


@pytest.mark.parametrize(
    ("name", "nesting", "way"),
    [
        ("sequence_conv-grouped", "FRR", "eager"),
        ("tree_parent-forest", "FRR", "graph"),
        ("sequence_pool-max", "FF", "eager"),
        ("sequence_group_norm-halves", "FF", "eager"),
        ("sequence_softmax-steps", "FFR", "eager"),
    ],
)
def test_other_nestings(name, nesting, way):
    check(nesting, way, *of_sources(next(x for x in SAMPLES if str(x) == name)))


AFTER = ("sequence_pool-first", "sequence_softmax-steps", "sequence_window_pool-max-apart")
LOOPLESS = [call for call in SAMPLES if call.op != "tree_lstm"]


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
