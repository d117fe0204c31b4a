"""`tfops.jit` on a function: how it can be called, how often it compiles, and bad values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.conformance.ops import BAD_TREES
from tests.helpers import assert_close, normal, rows
from tfops import layers as L
from tfops import raw
from tfops._jit import sizes

pytestmark = pytest.mark.slow
X = rows([3, 0, 4], 2)
InvalidArgument = tf.errors.InvalidArgumentError


def pooled(x, weight):
    y = raw.sequence_conv(x, weight, context_length=2, context_stride=2)
    return {"steps": y, "rows": raw.sequence_pool(tf.tanh(y), "mean")}


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_tape_around_it_gets_the_gradients(in_graph):
    weight = tf.Variable(normal(4, 3))

    def step(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            y = function(x, weight=weight)
            loss = tf.reduce_sum(y["rows"] ** 2) + tf.reduce_mean(tf.sin(y["steps"].values))
        return [y["steps"], y["rows"], *tape.gradient(loss, [x.values, weight])]

    compiled = tfops.jit(pooled)
    run = tf.function(step, autograph=False) if in_graph else step
    for x in (X, rows([1, 70, 2], 2)):
        for pair in zip(run(compiled, x), step(pooled, x), strict=True):
            assert_close(*pair)


def test_a_tape_around_a_model_that_updates_its_state():
    def gradients(wrap):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(5, 3), L.PerStep(keras.layers.BatchNormalization())]
        model, ids = (
            keras.Sequential([*layers, L.SequencePool()]),
            tf.ragged.constant([[1, 2], [4]]),
        )
        model(ids)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(wrap(lambda x: model(x, training=True))(ids)))
        found = tape.gradient(loss, model.trainable_weights)
        return [*map(tf.convert_to_tensor, found), *model.get_weights()]

    for pair in zip(gradients(tfops.jit), gradients(lambda x: x), strict=True):
        assert_close(*pair, 1e-4)


def test_python_arguments_control_flow_and_methods():
    class Scaler:
        @tfops.jit
        def scaled(self, x, factor, name="steps", unused=None):
            """Its docstring stays."""
            if factor > 1:  # a tensor, so this needs AutoGraph
                factor = -factor
            return {name: x * factor, "none": unused}

    found = Scaler().scaled(X, np.array(2, "float32"), name="twice")
    assert_close(found["twice"], X * -2)
    assert (found["none"], Scaler.scaled.__doc__) == (None, "Its docstring stays.")


def test_dense_arguments_uniform_rows_and_one_inside_another():
    inner = tfops.jit(lambda x: raw.sequence_pool(x, "sum"))
    outer = tfops.jit(lambda x, y: inner(x) + y)
    x = tf.RaggedTensor.from_tensor(tf.ones([2, 3, 1]))
    assert_close(outer(x, tf.ones([2, 1])), [[4], [4]])
    assert_close(tfops.jit(tf.square)(tf.constant(3.0)), 9)


def test_it_is_plain_where_that_is_asked_for():
    function = tfops.jit(lambda x: tf.reduce_mean(x.flat_values))  # which it would refuse
    with tfops.without_xla():
        assert_close(function(X), tf.reduce_mean(X.values))
    with pytest.raises(TypeError, match=r"`function` must be a Keras model or a function.*3"):
        tfops.jit(3)


def test_totals_that_span_a_factor_of_4_take_at_most_6_sizes():
    slots = tf.function(lambda a, b: sizes.slots_for([a, b], 0, False), autograph=False)
    totals = np.unique(np.geomspace(1, 2**28, 1500).astype("int32"))
    found = np.array([slots(tf.constant(n), tf.constant(n))[0] for n in totals])
    assert (found >= totals).all()
    assert (found[totals > 500] < 1.35 * totals[totals > 500]).all()
    for n in totals:
        assert len(set(found[(totals >= n) & (totals <= 4 * int(n))])) <= 6

    pairs = np.random.default_rng(0).integers(350, 1400, (300, 2), "int32") * 2 + np.int32([0, 1])
    found = np.array([slots(*map(tf.constant, pair)) for pair in pairs])
    assert (found >= pairs).all()
    assert len(np.unique(found, axis=0)) <= 6


def test_a_bad_tree_raises_its_error():
    functions = {}
    for call in (x for x in BAD_TREES if x.op == "ragged_tree_conv"):
        values, splits, parents, own_splits, filter = call.raw_leaves()
        given = [(values, splits), (parents, own_splits)]
        trees = [tf.RaggedTensor.from_row_splits(*pair, validate=False) for pair in given]
        with pytest.raises(InvalidArgument, match=call.message):
            functions.setdefault(call.op, tfops.jit(raw.ragged_tree_conv))(*trees, filter)
    assert functions


TABLE = normal(3, 2)
BAD = {
    "index": (raw.sequence_gather, [X, tf.ragged.constant([[0], [], [4]])], "index 4 for its 4"),
    "rows": (lambda x, y: x + y, [X, rows([4, 0, 3], 2)], "must have the rows and steps of `x`"),
    "splits": (
        lambda x: x,
        [tf.RaggedTensor.from_row_splits(tf.ones([3]), [0, 2, 1, 3], validate=False)],
        "never decrease",
    ),
    "table": (lambda x: tf.gather(TABLE, x), [tf.ragged.constant([[0, 3]])], "below 3 Received: 3"),
    "label": (
        lambda y, x: tfops.PerStepLoss("sparse_categorical_crossentropy")(y, x),
        [tf.ragged.constant([[0, 1, 0], [], [0, 2, 0, 0]]), tf.abs(X)],
        "A label in .* below 2 Received: 2",
    ),
    "own_assertion": (
        lambda x: (tf.debugging.assert_positive(x.values, name="mine"), x)[1],
        [X],
        "The assertion `.*mine",
    ),
    "own_gather": (
        lambda x, i: x.with_values(tf.gather(x.values, i.values, batch_dims=1)),
        [X, tf.ragged.constant([[0, 1, 7], [], [0] * 4])],
        "below 2 Received: 7",
    ),
    "numerics": (
        lambda x: x.with_values(tf.debugging.check_numerics(x.values / 0, "mine")),
        [X],
        "mine",
    ),
    "skipped_ids": (
        raw.sequence_nest,
        [X, tf.ragged.constant([[0, 0, 99], [], [0] * 4])],
        "must not skip so many",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_values_raise_and_change_no_variable(name):
    function, arguments, message = BAD[name]
    count = tf.Variable(0.0)

    def counting(*arguments):
        count.assign_add(1.0)
        return function(*arguments)

    with pytest.raises(InvalidArgument, match=message):
        tfops.jit(counting)(*arguments)
    assert float(count) == 0


def test_an_update_after_a_bad_call_waits_for_its_verdict():
    weight = tf.Variable(1.0)
    gather = tfops.jit(lambda x, i: raw.sequence_pool(raw.sequence_gather(x, i) * weight, "sum"))

    @tf.function(autograph=False)
    def step(indices):
        with tf.GradientTape() as tape:
            y = gather(tf.ones_like(X), indices)
        weight.assign_add(tape.gradient(y, weight))

    step(tf.ragged.constant([[0], [], [1]]))
    with pytest.raises(InvalidArgument, match="`indices` must count"):
        step(tf.ragged.constant([[0], [], [9]]))
    assert float(weight) == 5
