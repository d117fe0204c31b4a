"""What `fit` and `evaluate` compute and report for models over steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.helpers import assert_close, flat, normal, rows
from tfops import PerStepLoss, PerStepMetric
from tfops._keras.private import with_mask
from tfops.layers import (
    OnPadded,
    PerStep,
    SequenceConv,
    SequenceGather,
    SequencePool,
    SequenceUpSampling,
)

pytestmark = pytest.mark.usefixtures("op_by_op")
CrossEntropy = keras.losses.SparseCategoricalCrossentropy


def tagger(*layers):
    return keras.Sequential([keras.Input((None, 1), ragged=True), *layers])


@pytest.mark.parametrize(
    ("layer", "good", "bad"),
    [
        (SequenceGather, [[0, 1]], [[0, 7]]),
        (lambda: SequenceUpSampling(2), [[1] * 4], [[1] * 9]),
    ],
    ids=["index", "length"],
)
@pytest.mark.slow
def test_a_bad_value_raises_and_leaves_the_weights_under_jit_compile(layer, good, bad):
    ids, other = (keras.Input((None,), dtype="int32") for _ in range(2))
    y = SequencePool()(layer()([L.Embedding(4, 2, mask_zero=True)(ids), other]))
    model = keras.Model([ids, other], L.Dense(1)(y))
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile("sgd", "mse", jit_compile=True)
    x, target = np.array([[1, 2, 0]], "int32"), np.ones((1, 1))
    model.train_on_batch([x, np.array(good, "int32")], target)
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="must"):
        model.train_on_batch([x, np.array(bad, "int32")], target)
    for pair in zip(model.get_weights(), before, strict=True):
        assert_close(*pair, 0)
    own_step = tf.function(lambda x: model(x, training=True), jit_compile=True)
    with pytest.raises(ValueError, match=r"`tfops.jit` in place of `jit_compile=True`"):
        own_step([x, np.array(bad, "int32")])


EYE = {"activation": "softmax", "kernel_initializer": keras.initializers.Constant(np.eye(2))}
HEADS = {
    "dense": lambda: PerStep(L.Dense(2, **EYE)),
    "model": lambda: PerStep(keras.Sequential([L.Dense(2, **EYE)])),
    "half": lambda: PerStep(L.Dense(2, dtype="mixed_float16", **EYE)),
    "conv": lambda: SequenceConv(2, 1, **EYE),
    "strided": lambda: SequenceConv(2, 1, strides=3, **EYE),
    "on_padded": lambda: OnPadded(L.Dense(2, **EYE)),
    "by_length": lambda: OnPadded(keras.Sequential([L.Lambda(lambda x: x), L.Dense(2, **EYE)])),
}


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
@pytest.mark.parametrize(
    ("head", "form"),
    [(head, form) for head in HEADS for form in ("masked", "ragged")] + [("dense", "compiled")],
)
def test_a_softmax_keeps_its_logits(head, form):
    layer, loss = HEADS[head](), PerStepLoss(CrossEntropy())
    x, mask = tf.constant([[[40.0, 0], [0, 0]]]), tf.constant([[True, False]])
    layer.build(x.shape)

    def run(x, mask):
        with tf.GradientTape() as tape:
            y = layer((tf.ragged.boolean_mask if form == "ragged" else with_mask)(x + 0, mask))
            value = loss(tf.ones_like(y[..., 0], "int32"), y)
        return value, tape.gradient(value, layer.trainable_weights[-1])

    value, d_bias = (tf.function(run, jit_compile=True) if form == "compiled" else run)(x, mask)
    assert_close(value, 40)
    assert_close(d_bias, [1, -1])


STEPS = tf.RaggedTensor.from_row_lengths(tf.constant([[3.0]] + [[1.0]] * 20), [1, 20])


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.slow
def test_the_reported_loss_is_the_mean_over_steps(batch_size):
    model = tagger(PerStep(L.Dense(1, kernel_initializer="ones")))
    model.compile(keras.optimizers.SGD(0.0), PerStepLoss("mse"))
    options = {"batch_size": batch_size, "verbose": 0}
    assert_close(model.evaluate(STEPS, 0 * STEPS, **options), 29 / 21)
    assert_close(model.fit(STEPS, 0 * STEPS, epochs=2, **options).history["loss"], [29 / 21] * 2)
    assert_close(model.evaluate(STEPS[:1], 0 * STEPS[:1], **options), 9)


@pytest.mark.slow
def test_a_subclass_that_gives_another_number_is_left_to_keras():
    class Scaled(PerStepLoss):
        def __call__(self, *args):
            return 0.1 * super().__call__(*args)

    model = tagger(PerStep(L.Dense(1, kernel_initializer="ones")))
    model.compile("sgd", Scaled("mse"))
    assert_close(model.evaluate(STEPS, 0 * STEPS, batch_size=1, verbose=0), 0.5)


@pytest.mark.slow
def test_also_beside_other_outputs_and_losses():
    x = keras.Input((None, 1), ragged=True)
    y = PerStep(L.Dense(1, kernel_initializer="ones", kernel_regularizer="l2"), name="steps")(x)
    model = keras.Model(x, [y, SequencePool(name="rows")(y)])
    model.compile("sgd", [PerStepLoss("mse"), "mse"], loss_weights=[2, 3])
    labels = [0 * STEPS, tf.zeros([2, 1])]
    found = model.evaluate(STEPS, labels, batch_size=1, verbose=0, return_dict=True)
    expected = {"loss": 2 * 29 / 21 + 3 * 5 + 0.01, "steps_loss": 29 / 21, "rows_loss": 5}
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("ignored", [None, 2])
@pytest.mark.slow
def test_ignored_and_negative_labels_count_nowhere(ignored):
    x = tf.RaggedTensor.from_row_lengths(tf.constant([[1.0], [1], [-1], [1], [1]]), [2, 3])
    labels = x.with_values([0, ignored or -1, 0, 0, ignored or -1])
    model = tagger(PerStep(L.Dense(3, kernel_initializer=keras.initializers.Constant([[1, 0, 0]]))))
    loss = CrossEntropy(from_logits=True, ignore_class=ignored or -1)
    metrics = [PerStepMetric("accuracy"), PerStepMetric("sparse_categorical_accuracy")]
    model.compile("sgd", PerStepLoss(loss), metrics=metrics)
    expected = loss(labels.values, model(x).values)
    assert_close(model.evaluate(x, labels, batch_size=1, verbose=0), [expected, 2 / 3, 2 / 3])


def test_accuracy_skips_negative_labels_by_itself_and_a_regression_keeps_them():
    labels, logits = tf.ragged.constant([[0, -1, -100, 1]]), rows([4], 2) * 0 + [1, 0]
    assert_close(PerStepMetric("accuracy")(labels, logits), 0.5)
    assert_close(PerStepMetric("mae")(labels, logits[..., 1:]), 25.5)


@pytest.mark.slow
def test_class_weight_is_refused_after_a_fit_with_row_weights():
    model = keras.Sequential([keras.Input((2, 1)), PerStep(L.Dense(2))])
    model.compile("sgd", PerStepLoss(CrossEntropy(from_logits=True)))
    x, y = normal(2, 2, 1), np.array([[0, 1], [1, 0]])
    model.fit(x, y, sample_weight=np.ones(2, "float32"), verbose=0)
    with pytest.raises(ValueError, match="pass it to `PerStepLoss`"):
        model.fit(x, y, class_weight={1: 5}, verbose=0)


@pytest.mark.slow
def test_a_correlation_across_the_steps_under_xla():
    a, b, mask = normal(2, 4, 1), normal(2, 4, 1, seed=1), np.arange(8).reshape(2, 4) % 3 > 0
    metric = PerStepMetric(keras.metrics.PearsonCorrelation(axis=0))
    run = tf.function(lambda a, b, mask: metric(a, with_mask(b + 0, mask)), jit_compile=True)
    assert_close(run(a, b, mask), np.corrcoef(a[mask, 0], b[mask, 0])[0, 1])


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_dense_layers_bias_gradient_in_bfloat16(inside, wrap):
    dense = L.Dense(4, dtype="mixed_bfloat16", bias_initializer="ones")
    layer, x = PerStep(keras.Sequential([dense]) if inside else dense), rows([8000], 2)
    assert_close(flat(layer(x)), dense(x.values), 0)

    def run():
        with tf.GradientTape() as tape:
            y = layer(x, training=True).values
        return tape.gradient(y, dense.bias)

    assert_close(wrap(run)(), [8000] * 4, 0)
