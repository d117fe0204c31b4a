"""Code that tfops doesn't know gives the right result under `tfops.jit`, or is refused by name."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

import tfops
from tests.helpers import assert_close, normal, rows
from tests.whole.test_room import built_in
from tfops import layers as L
from tfops import raw

pytestmark = pytest.mark.usefixtures("uncompiled")
X, W = rows([3, 0, 4], 4), tf.constant(normal(4, 4))
NESTED = tf.RaggedTensor.from_row_splits(rows([2, 0, 5, 1], 4), np.array([0, 3, 3, 4]))


def heads(x):
    return tf.reshape(x, [-1, 2, 2])


# Functions of the flat values.
ALONE = {
    "arithmetic": lambda x: tf.where(x > 0, tf.sqrt(x * x + 1), x * W[0] - W[:1]),
    "product": lambda x: x @ W,
    "einsum": lambda x: tf.einsum("ni,ij->nj", x, W) + tf.einsum("...i,ij->...j", x, W),
    "heads": lambda x: tf.transpose(heads(x) @ heads(x), [0, 2, 1]),
    "features": lambda x: tf.nn.l2_normalize(x, -1) + tf.nn.softmax(tf.cumsum(x, 1)),
    "slices": lambda x: tf.concat([x[:, 2:], x[..., :1], tf.gather(x, [3], axis=1)], -1),
    "split": lambda x: (
        tf.stack(tf.split(x, 2, 1), 1) + tf.pad(x[:, None, :2], [[0, 0], [0, 1], [0, 0]])
    ),
    "shapes": lambda x: x / tf.cast(tf.shape(x)[-1], "float32") + tf.ones(tf.shape(x)),
    "classes": lambda x: tf.one_hot(tf.argmax(x, 1), 4) + tf.gather(W, tf.argmin(x, 1)),
    "custom_gradient": tf.nn.silu,
    "norm": lambda x: tf.clip_by_norm(x, 1.0, [1]) * tf.norm(x, axis=-1, keepdims=True),
    "roll": lambda x: tf.slice(tf.roll(x, 1, -1), [0, 1], [-1, 2]),
}
ACROSS = {
    "Mean": lambda x: x - tf.reduce_mean(x, 0),
    "Max": lambda x: x / tf.reduce_max(x),
    "Sum": lambda x: tf.nn.l2_normalize(x),
    "Cumsum": tf.cumsum,
    "Roll": lambda x: tf.roll(x, 1, 0),
    "ReverseV2": lambda x: tf.reverse(x, [-2]),
    "StridedSlice": lambda x: x[::-1],
    "StridedSlice first": lambda x: x - x[0],
    "StridedSlice ellipsis": lambda x: x - x[..., 0, :],
    "Cast": lambda x: x / tf.cast(tf.shape(x)[0], "float32"),
    "Cast size": lambda x: x / tf.cast(tf.size(x), "float32"),
    "Cast range": lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), "float32")[:, None],
    "MatMul": lambda x: x @ tf.matmul(x, x, transpose_a=True),
    "MatMul attention": lambda x: tf.matmul(x, x, transpose_b=True) @ x,
    "Einsum": lambda x: x * tf.einsum("ni->i", x),
    "Einsum pairs": lambda x: tf.einsum("ni,mi->ni", x, x),
    "Transpose": lambda x: tf.transpose(tf.nn.softmax(tf.transpose(x))),
    "Softmax": lambda x: tf.nn.softmax(x[:, 0]),
    "Reshape": lambda x: tf.reshape(tf.reshape(x, [-1, 8])[:, ::-1], [-1, 4]),
    "ConcatV2": lambda x: tf.concat([x[:, :1], x[:, 1:2]], 0),
    "GatherV2": lambda x: x - tf.gather(x, [-1 % 7]),
    "Mul": lambda x: x * tf.ones([7, 1]),
    "Mul outer": lambda x: tf.reduce_sum(x[:, 0] * x[:, :1], 1),
    "Pad": lambda x: tf.pad(x, [[1, 0], [0, 0]]),
    "StatelessIf": lambda x: tf.cond(tf.constant(True), lambda: x[::-1], lambda: x),
    "PartitionedCall": tf.function(tf.cumsum),
}


@pytest.mark.parametrize("name", ALONE)
def test_code_that_treats_each_step_alone_is_right(name):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch([x.values, W])
            y = x.with_values(ALONE[name](x.values))
            loss = tf.sin(raw.sequence_pool(y, "sum"))
        d_x, d_w = tape.gradient(loss, [x.values, W], unconnected_gradients="zero")
        return y, x.with_values(tf.convert_to_tensor(d_x)), tf.convert_to_tensor(d_w)

    for pair in zip(tfops.jit(function)(X), function(X), strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("name", ACROSS)
def test_code_that_looks_across_steps_is_refused(name):
    def function(x):
        with tf.name_scope("mine"):
            return raw.sequence_softmax(
                tf.RaggedTensor.from_row_splits(
                    ACROSS[name](x.values), x.row_splits, validate=False
                )
            )

    with pytest.raises(ValueError, match=f"each step alone.*`mine/.*`, a {name.split()[0]}"):
        tfops.jit(function)(X)


class Centre(keras.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0)


def input_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        y = raw.sequence_pool(x, "max")
    return tf.reduce_mean(tape.gradient(y, x.values))


def gradient_of(target):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(W)
            y = target(x.with_values(x.values @ W))
        return tape.gradient(y, W)

    return function


@tf.custom_gradient
def decayed(x):
    return x, lambda g: g + 0.1 * x


def summed(x):
    return raw.sequence_pool(x, "sum")


def shifted(_, y):
    return tf.cast(tf.roll(y, 1, 0) > y, "float32")


def stored(x):
    TOTAL.assign(tf.reduce_sum(x.values))


TOTAL, LOOKUP = tf.Variable(0.0), K.IntegerLookup(vocabulary=[1])
CODING, PENALISED = L.TreeCoding(Centre()), L.PerStep(K.Dense(2, activity_regularizer="l2"))
TREE = tf.ragged.constant([[-1, 0, 0], [], [-1, 0, 1, 2]])
METRIC = tfops.PerStepMetric(shifted)
ROLLING = L.SequenceConv(2, 2, activity_regularizer=lambda y: tf.reduce_sum(shifted(0, y)))
STEP = "each step alone.*"
REFUSED = {
    "flat_result": (lambda x: x.values, "must not hold or count the filler"),
    "size_result": (lambda x: tf.shape(x.values)[0], "must not hold or count the filler"),
    "size_as_length": (
        lambda x: raw.sequence_pool(
            tf.RaggedTensor.from_row_lengths(x.values, tf.shape(x.values)[:1], validate=False),
            "sum",
        ),
        "filler",
    ),
    "gradient_of_mean": (gradient_of(lambda y: tf.reduce_mean(y.values)), STEP + "a Mean"),
    "gradient_of_steps": (gradient_of(lambda y: y.values), "must get no gradient"),
    "custom_gradient": (
        gradient_of(lambda y: summed(y.with_values(decayed(y.values)))),
        "must get no gradient",
    ),
    "own_loss": (lambda x: tfops.PerStepLoss(lambda _, y: y - y[-1])(x, x), "a StridedSlice"),
    "own_metric": (lambda x: METRIC(x, x), "a Roll"),
    "own_regularizer": (lambda x: (ROLLING(x), ROLLING.losses), "a Roll"),
    "stored": (stored, STEP + "a Sum"),
    "gradient": (input_gradient, STEP + "a Mean"),
    "ragged_mean": (lambda x: tf.reduce_mean(x, 1), STEP),
    "ragged_slice": (lambda x: x[:, ::2], "`SequenceGather` to pick steps"),
    "to_tensor": (lambda x: x.to_tensor(), STEP),
    "reshape": (lambda x: raw.reshape(x, [-1, 2]), STEP),
    "per_step": (L.PerStep(Centre(name="centre")), STEP + "centre"),
    "bare_norm": (
        functools.partial(K.BatchNormalization(), training=True),
        "norm in `PerStep`",
    ),
    "activation": (L.SequenceConv(2, 2, activation=Centre(name="centre")), STEP + "centre"),
    "pooled_activation": (L.SequenceConvPool(2, 2, activation=Centre()), STEP),
    "coding_activation": (lambda x: CODING([x, TREE]), STEP),
    "inner_regularizer": (
        lambda x: (PENALISED(x), PENALISED.losses),
        "regularizer on the tfops layer",
    ),
    "by_length": (L.OnPadded(K.GroupNormalization(2, name="groups")), "follows_mask=True.*groups"),
    "lookup": (
        lambda x: LOOKUP(tf.cast(x[..., 0], "int64")),
        r"dataset\.map.*the lookup",
    ),
    "padding_of_masked_rows": (
        lambda x: L.ToPadded(name="pad")(x, mask=x[..., 0] > 0),
        "`pad` must have a `length`",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    function, message = REFUSED[name]
    function(X)
    with pytest.raises(ValueError, match=message):
        tfops.jit(function)(X)


def test_text_is_refused_with_the_way_to_move_it():
    with pytest.raises(ValueError, match=r"dataset\.map.*strings of shape"):
        tfops.jit(lambda x: x)(tf.ragged.constant([["a"], []]))


def test_inner_rows_that_are_filler_are_not_counted():
    assert_close(tfops.jit(lambda x: x.row_lengths())(NESTED), [3, 0, 1])
    for function in (
        lambda x: x.values.nrows(),
        lambda x: tf.reduce_mean(tf.cast(x.values.row_lengths(), "float32")),
        lambda x: raw.sequence_window_pool(x).values.row_lengths(),
        lambda x: raw.sequence_pool(x.values, "sum"),
    ):
        with pytest.raises(ValueError, match="filler"):
            tfops.jit(function)(NESTED)


def test_tensorflow_is_left_as_it_was():
    from tensorflow.python.ops.ragged import ragged_tensor

    before = ragged_tensor.match_row_splits_dtypes
    with pytest.raises(ValueError, match="filler"):
        tfops.jit(lambda x: x.values)(X)
    assert ragged_tensor.match_row_splits_dtypes is before


@pytest.mark.parametrize(
    "key", [np.s_[:, 1:], np.s_[:, :-1], np.s_[:, -2:9, :2], np.s_[:, 3:1], np.s_[:, -9:2]], ids=str
)
def test_a_slice_of_each_row(key):
    assert_close(tfops.jit(lambda x: x[key])(X), X[key])


def test_a_tape_outside_is_refused_a_custom_gradient_of_your_own():
    def through(function):
        return gradient_of(tfops.jit(lambda y: summed(y.with_values(function(y.values)))))(X)

    assert_close(through(tf.nn.silu), gradient_of(lambda y: summed(tf.nn.silu(y)))(X))
    with pytest.raises(ValueError, match="Put the tape inside"):
        through(decayed)


def test_where_and_an_embedding_of_nested_rows():
    embed, ids = K.Embedding(3, 2), tf.cast(NESTED[..., 0] > 0, "int32")

    x = X[..., 0]

    def function(x, ids):
        return tf.where(x > 0, x, 0.5), embed(ids)

    for pair in zip(tfops.jit(function)(x, ids), function(x, ids), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    "make", [*built_in(keras.losses, keras.Loss), *built_in(keras.metrics, keras.Metric)]
)
@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")
@pytest.mark.long
@pytest.mark.full
def test_each_of_keras_s_losses_and_metrics(make):
    name, wrap = (
        type(make()).__name__,
        tfops.PerStepLoss if isinstance(make(), keras.Loss) else tfops.PerStepMetric,
    )
    y_pred, classes = X.with_values(tf.nn.softmax(X.values[:, :3])), X.with_values(np.arange(7) % 3)
    sparse = name.startswith("Sparse") or name in ("Circle", "CategoricalGeneralizedCrossEntropy")
    y_true = classes if sparse else tf.one_hot(classes, 3)
    if name in ("IoU", "MeanIoU"):
        y_true, y_pred = classes, tf.cast(classes // 2, "float32")
    assert_close(tfops.jit(wrap(make()))(y_true, y_pred), wrap(make())(y_true, y_pred))
