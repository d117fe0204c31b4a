"""The state of the two convolutions."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import as_under_xla, assert_close, normal, rows
from tfops import layers as L
from tfops._keras.private import with_mask

pytestmark = pytest.mark.usefixtures("op_by_op")
X = rows([6, 0, 2, 12], 4)
conv = functools.partial(functools.partial, L.SequenceConv, 4)
transpose = functools.partial(functools.partial, L.SequenceConvTranspose, 3, padding="causal")
# name: (the layer, the steps of its state)
LAYERS = {
    "dilated": (conv(3, padding="causal", dilation_rate=2), 4),
    "trainable": (conv(2, padding="causal", padding_trainable=True), 1),
    "depthwise": (conv(4, padding="causal", groups=4), 3),
    "single": (conv(1, padding="causal"), 0),
    "strided": (conv(5, strides=2, padding="causal"), 4),
    "codec": (conv(5, strides=2, context_start=-3, padding_trainable=True), 3),
    "apart": (conv(1, strides=2, context_start=1), 0),
    "transpose": (transpose(7, 3), 2),
    "transpose_dilated": (transpose(3, dilation_rate=2), 4),
    "transpose_apart": (transpose(2, 3), 0),
}


def twins(name):
    """The layer with a state, and without."""
    layer, plain = (LAYERS[name][0](return_state=x) for x in (True, False))
    layer.build(X.shape), plain.build(X.shape)
    plain.set_weights([normal(*w.shape) for w in plain.weights])
    layer.set_weights(plain.get_weights())
    return layer, plain


@pytest.mark.parametrize("form", ["ragged", "masked", "nested"])
@pytest.mark.parametrize("name", LAYERS)
def test_pieces_give_the_values_and_gradients_of_the_whole(name, form):
    layer, plain = twins(name)

    def through(piece, state):
        if form == "masked":
            mask = tf.sequence_mask(piece.row_lengths())
            y, state = layer(with_mask(piece.to_tensor(np.nan), mask), initial_state=state)
            return tf.ragged.boolean_mask(y, y._keras_mask), state
        if form == "nested":
            y, state = layer(tf.RaggedTensor.from_row_lengths(piece, [3, 1]), initial_state=state)
            return y.values, state
        return layer(piece, initial_state=state)

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X.values)
        state, outputs = None, []
        for start, end in [(0, 2), (2, 2), (2, 4), (4, 12)]:
            y, state = through(X[:, start:end], state)
            assert state.shape[-2] == LAYERS[name][1]
            outputs.append(y)
        both = [tf.concat(outputs, 1), plain(X)]
        losses = [tf.reduce_sum(tf.sin(y.values)) for y in both]
    assert_close(*both)
    found, expected = (
        map(tf.convert_to_tensor, tape.gradient(loss, [X.values, *x.trainable_weights]))
        for loss, x in zip(losses, (layer, plain), strict=True)
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("name", ["strided", "codec"])
def test_whole_rows_need_not_be_multiples_of_the_stride(name):
    (layer, plain), x = twins(name), rows([5, 0, 1], 4)
    y, state = layer(x)
    assert_close(y, plain(x))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"stride, 2.*row 0 has 5 steps"):
        layer(x, initial_state=state)


@pytest.mark.parametrize("make", [conv(3, padding="causal"), transpose(5, 2)])
def test_the_state_is_the_last_inputs_oldest_first(make):
    x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    assert_close(make(return_state=True)(x)[1][:, :, 0], [[2, 3], [0, 4]])


def test_like_gives_the_last_piece_its_length():
    layer, plain = twins("transpose")
    x, like, state = keras.Input((None, 4)), keras.Input((None, 1)), keras.Input((2, 4))
    y, _ = layer([keras.layers.Masking()(x), keras.layers.Masking()(like)], initial_state=state)
    model, last = keras.Model([x, like, state], y), rows([4, 0, 2, 8], 1)
    first, state = layer(X[:, :10])
    y = model(
        [X[:, 10:].to_tensor(), last.to_tensor()[:, ::-1] * [[[0]], [[1]], [[1]], [[1]]], state]
    )
    whole = plain([X, rows([18, 0, 8, 38], 1)])
    assert_close(tf.concat([first, tf.ragged.boolean_mask(y, y._keras_mask)], 1), whole)


def test_a_piece_whose_length_is_checked_keeps_kerass_xla_off():
    layer, x = LAYERS["strided"][0](), keras.layers.Masking()(keras.Input((None, 4)))
    layer(x)
    assert layer.supports_jit
    layer(x, initial_state=keras.Input((4, 4)))
    assert not layer.supports_jit


def test_xla_may_train_on_whole_rows_but_not_on_pieces_that_need_a_check():
    layer, x, state = LAYERS["strided"][0](), tf.ones([1, 4, 4]), tf.zeros([1, 4, 4])
    layer(x, initial_state=state)
    with as_under_xla():
        assert_close(layer(x, training=True), layer(x, initial_state=state))
        with pytest.raises(ValueError, match="must not train"):
            layer(x, training=True, initial_state=state)
    compiled = tf.function(lambda x: layer(x, initial_state=state), jit_compile=True)
    assert np.isnan(compiled(x[:, :3])).all()
