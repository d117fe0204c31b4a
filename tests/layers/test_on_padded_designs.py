"""`OnPadded` gives each row what its layer gives that row alone, whatever the layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.helpers import as_list, assert_close, assert_like_each_row, normal, rows
from tfops._keras.private import with_mask
from tfops.layers import OnPadded, SequenceConv, SequencePool

pytestmark = pytest.mark.usefixtures("op_by_op")
X = rows([3, 0, 6, 1, 3], 4)


def graph(function):
    x = keras.Input((None, 4))
    return keras.Model(x, function(x))


def block(x):
    return L.LayerNormalization()(x + L.MultiHeadAttention(2, 4)(x, x))


class Block(keras.Layer):
    def build(self, shape):
        self.attend, self.norm = L.MultiHeadAttention(2, 4), L.LayerNormalization()
        self.attend.build(shape, shape), self.norm.build(shape)

    def call(self, x):
        return self.norm(x + self.attend(x, x))

    def compute_output_shape(self, shape):
        return shape


class Centring(keras.Layer):
    """Takes a mask and ignores it. It notes the shape of each real call."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking, self.shapes = True, set()

    def call(self, x, mask=None):
        if tf.executing_eagerly():
            self.shapes.add(tuple(x.shape))
        return x - tf.reduce_mean(x, 1, keepdims=True)


def from_state(x):
    state = L.Dense(4)(L.GlobalAveragePooling1D()(x * x))
    return L.GRU(4, return_sequences=True)(L.Dense(4)(x) + x, initial_state=state)


def within_a_step(x):
    x = L.EinsumDense("abc,cde->abde", (None, 2, 2))(x)
    x = L.MultiHeadAttention(1, 2, attention_axes=(2,))(x, x)
    return L.EinsumDense("abde,dec->abc", (None, 4))(x)


KNOWN = {
    "two_blocks": lambda: graph(lambda x: block(block(x))),
    "nested_blocks": lambda: keras.Sequential([graph(block), graph(block)]),
    "causal": lambda: graph(lambda x: block(L.Conv1D(4, 2, padding="causal")(x))),
    "ours_inside": lambda: graph(lambda x: SequenceConv(4, 3)(x + SequenceConv(4, 3)(x))),
    "state": lambda: graph(from_state),
}
UNKNOWN = {
    "subclassed_blocks": lambda: keras.Sequential([Block(), Block()]),
    "group_norm": lambda: L.GroupNormalization(2),
    "centring": Centring,
    "softmax_over_steps": lambda: graph(lambda x: keras.ops.softmax(x, 1)),
    "norm_over_steps": lambda: graph(lambda x: L.UnitNormalization(1)(L.Dense(4)(x) + 1)),
    "same_convolution": lambda: graph(lambda x: L.Conv1D(4, 3, padding="same")(x + 1)),
    "within_a_step": lambda: graph(within_a_step),
    "ours_inside_too": lambda: graph(lambda x: SequenceConv(4, 3)(x[:, ::-1])),
}


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_outputs_and_gradients(name):
    layer = OnPadded((KNOWN | UNKNOWN)[name]())
    x = X if name != "state" else rows([3, 6, 1], 4)  # Keras's mean of no steps is NaN
    found = layer(x)
    assert layer._by_length == (name in UNKNOWN)
    if layer.trainable_weights:
        assert_like_each_row(layer, layer.layer, x)
    assert_close(found, [layer.layer(row[None])[0] if len(row) else row for row in as_list(x)])
    mask = tf.sequence_mask(x.row_lengths(), 7)[:, ::-1]
    at_the_end = tf.scatter_nd(tf.where(mask), x.values - 9, [len(mask), 7, 4]) + 9
    assert_close(tf.boolean_mask(layer(with_mask(at_the_end, mask)), mask), found.values)


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
@pytest.mark.parametrize(
    "name", ["two_blocks", pytest.param("subclassed_blocks", marks=pytest.mark.full)]
)
@pytest.mark.slow
def test_in_a_graph_and_an_export(name, tmp_path):
    layer = OnPadded((KNOWN | UNKNOWN)[name]())
    model = keras.Sequential([keras.Input((None, 4), ragged=True), layer])

    def run(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_sum(tf.sin(y.values))
        return [y, *tape.gradient(loss, model.trainable_weights)]

    traced = tf.function(run, [tf.RaggedTensorSpec([None, None, 4], ragged_rank=1)])
    for x in (X, X[:0]):
        for pair in zip(traced(x), run(x), strict=True):
            assert_close(*pair, 1e-4)
    tfops.export_saved_model(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(X), model(X))


def test_a_user_can_vouch_for_a_layer():
    unknown, vouched = OnPadded(Centring()), OnPadded(Centring(), follows_mask=True)
    unknown(X), vouched(X)
    assert unknown.layer.shapes == {(2, 3, 4), (1, 1, 4), (1, 6, 4)}
    assert vouched.layer.shapes == {(5, 6, 4)}
    assert OnPadded(L.GRU(1), follows_mask=True).get_config()["follows_mask"]


def test_only_a_layer_that_runs_once_lets_keras_compile():
    for make, expected in [(KNOWN["two_blocks"], True), (Centring, False)]:
        layer = OnPadded(make())
        keras.Sequential([keras.Input((None, 4)), L.Masking(), layer])
        assert layer.supports_jit == expected


def test_several_arguments_and_a_result_for_each_row():
    class Compare(keras.Layer):
        supports_masking = True

        def call(self, a, b, offset):
            return tf.reduce_mean(a, 1) * tf.reduce_min(b, 1) + offset

    a, b, offset = rows([2, 2, 1, 2], 3), rows([1, 3, 3, 1], 3), normal(4, 3)
    expected = [x.mean(0) * y.min(0) for x, y in zip(as_list(a), as_list(b), strict=True)] + offset
    layer = OnPadded(Compare())
    for run in (layer, tf.function(layer)):
        assert_close(run(a, b, tf.constant(offset)), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_an_activity_loss_covers_the_real_steps(wrap):
    layer = OnPadded(L.Dense(2, bias_initializer="ones", activity_regularizer="l1"))
    x = rows([3, 6, 1, 3], 4)
    y, losses = wrap(lambda: (layer(x), layer.losses))()
    assert_close(losses, [0.01 * np.abs(y.values).sum() / 4])


def test_batch_norm_in_a_known_model_sees_the_real_steps():
    norm = L.BatchNormalization(momentum=0.0)
    OnPadded(graph(lambda x: norm(x + 1)))(X, training=True)
    assert_close(norm.moving_mean, X.values.numpy().mean(0) + 1)


def test_what_cannot_run_in_parts_is_refused():
    class Counting(Centring):
        def build(self, shape):
            self.count = self.add_weight((), "zeros", trainable=False, name="count")

        def call(self, x, mask=None):
            self.count.assign_add(1.0)
            return x

    normalised = OnPadded(keras.Sequential([Centring(), L.BatchNormalization(name="norm")]))
    assert normalised(X).shape == X.shape
    with pytest.raises(ValueError, match=r"`follows_mask=True`.*BatchNormalization `norm`"):
        normalised(X, training=True)
    with pytest.raises(ValueError, match=r"state of the whole batch.*updates of.*count"):
        OnPadded(Counting())(X)


def test_a_pool_after_a_lost_mask_inside_a_known_model():
    layer = OnPadded(graph(lambda x: SequencePool("mean")(x + 1)))
    assert_close(layer(X), SequencePool("mean")(X + 1))


def test_an_einsum_over_the_steps():
    inner = graph(lambda x: L.EinsumDense("abc,cd->ad", (2,))(x + 1))
    x = rows([3, 6, 1], 4)
    assert_close(OnPadded(inner)(x), [inner(row[None])[0] for row in as_list(x)])
