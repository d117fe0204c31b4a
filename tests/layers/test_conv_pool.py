"""`SequenceConvPool` equals the two layers, whichever backward pass its gradient takes."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.axes import added
from tests.helpers import assert_close, normal, rows
from tfops.layers import SequenceConv, SequenceConvPool, SequencePool
from tfops.raw._conv import sparse

FEATURES = 32
LONG, SHORT = [900, 0, 1, 1300], [3, 0, 5]
SPEC = tf.RaggedTensorSpec([None, None, FEATURES], ragged_rank=1)


def both(x, filters=4, **options):
    """The layer, and the two layers with the same weights."""
    one, conv = (kind(filters, 3, **options) for kind in (SequenceConvPool, SequenceConv))
    pool = SequencePool("max", dtype=options.get("dtype"))
    for layer in (one, conv):
        layer(x)
    one.set_weights([weight + 0.1 for weight in one.get_weights()])
    conv.set_weights(one.get_weights())
    return [
        (lambda x: one(x, training=True), one.trainable_weights),
        (lambda x: pool(conv(x, training=True), training=True), conv.trainable_weights),
    ]


def step(model, weights, x):
    values = getattr(x, "values", x)
    with tf.GradientTape() as tape:
        tape.watch(values)
        y = model(x)
        loss = tf.reduce_sum(tf.sin(y))
    return [y, *map(tf.convert_to_tensor, tape.gradient(loss, [values, *weights]))]


def assert_agree(x, tolerance=1e-5, **options):
    for pair in zip(*(step(*side, x) for side in both(x, **options)), strict=True):
        assert_close(*pair, tolerance)


def count_skips(x, tolerance=None, **options):
    """How many times a step skips the zeros. It runs op by op, since a graph has both branches."""
    with (
        mock.patch.object(tf.config, "functions_run_eagerly", return_value=True),
        mock.patch.object(sparse, "_sparse", wraps=sparse._sparse) as skipping,
    ):
        step(*both(x, **options)[0], x)
    return skipping.call_count


@added(
    activation=["relu", None, "softmax", tf.square, tf.negative],
    options=[
        {},
        {"strides": 2, "padding": "valid"},
        {"dilation_rate": 3, "padding": "causal"},
        {"filters": 80},
        {"dtype": "mixed_float16", "tolerance": 1e-2},
    ],
)
@pytest.mark.usefixtures("op_by_op")
def test_long_rows_skip_the_zeros(activation, options):
    x = rows(LONG, FEATURES, dtype="float16" if "dtype" in options else "float32")
    assert_agree(x, activation=activation, **options)
    # Softmax spreads a maximum's gradient over all the filters. With fewer outputs or more
    # filters, that leaves too few zeros.
    dense = activation == "softmax" and ("strides" in options or "filters" in options)
    assert count_skips(x, activation=activation, **options) == (0 if dense else 1)


@pytest.mark.parametrize(
    ("lengths", "period", "options", "skips"),
    [
        (LONG, 400, {}, True),
        (LONG, 2, {}, False),  # half of the steps tie
        (SHORT, 400, {}, False),
        (LONG, 400, {"groups": 2}, False),
        (LONG, 400, {"padding_trainable": True}, False),
    ],
)
@pytest.mark.usefixtures("op_by_op")
def test_ties_share_the_gradient(lengths, period, options, skips):
    x = rows(lengths, FEATURES)
    x = x.with_values(tf.gather(x.values, tf.range(sum(lengths)) % period))
    assert_agree(x, 1e-4, **options)
    assert count_skips(x, **options) == skips


@pytest.mark.usefixtures("op_by_op")
def test_a_nan_stays_in_its_row():
    x = rows(LONG, FEATURES)
    x = x.with_values(tf.tensor_scatter_nd_update(x.values, [[900, 0]], [np.nan]))
    found, expected = (step(*side, x) for side in both(x))
    assert np.isnan(found[0]).any(1).tolist() == [False, False, True, False]
    assert np.flatnonzero(np.isnan(found[1]).any(1)).tolist() == [900]
    assert np.isnan(found[2][1]).all()  # the tap that read it
    for pair in zip(found[:2], expected[:2], strict=True):
        np.testing.assert_allclose(*pair, 1e-5, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_second_derivative_follows_a_gradient_that_is_zero(way):
    x = rows(LONG, FEATURES)
    upstream = tf.constant(normal(4, 4) * [0, 1, 1, 1], tf.float32)

    def second(model, weights, x):
        with tf.GradientTape() as outer:
            outer.watch([x.values, upstream])
            with tf.GradientTape() as inner:
                inner.watch(x.values)
                y = model(x)
            gradients = inner.gradient(y, [x.values, *weights], upstream)
            loss = sum(tf.reduce_sum(tf.sin(g)) for g in gradients)
        return [*gradients, *outer.gradient(loss, [x.values, upstream, *weights])]

    (model, weights), two = both(
        x, activation="tanh", kernel_initializer=keras.initializers.RandomNormal(0, 0.02)
    )
    expected = second(*two, x)
    run = functools.partial(second, model, weights)
    found = tf.function(run, [SPEC], autograph=False)(x) if way == "graph" else run(x)
    for pair in zip(found, expected, strict=True):
        assert_close(*map(tf.convert_to_tensor, pair), 1e-4)


@pytest.mark.slow
def test_a_reloaded_training_graph_has_the_gradient(tmp_path):
    x, module = rows(LONG, FEATURES), tf.Module()
    (model, weights), two = both(x)
    module.weights = [weight.value for weight in weights]
    module.run = tf.function(model, [SPEC], autograph=False)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for pair in zip(step(loaded.run, list(loaded.weights), x), step(*two, x), strict=True):
        assert_close(*pair)


@pytest.mark.slow
def test_the_jacobians_agree():
    x = rows([400, 0, 300], FEATURES)

    def jacobian(model, _):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            y = model(x)[0, :2]
        return tape.jacobian(y, x.values)

    assert_close(*(jacobian(*side) for side in both(x, activation="tanh")))
