"""The layers that lengthen, normalise, pick from and nest rows, and SequenceConv's state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

from tests.helpers import assert_close, assert_like_each_row, normal, rows
from tfops import layers as L
from tfops._keras.private import with_mask

pytestmark = pytest.mark.usefixtures("op_by_op")
X = rows([3, 0, 1, 6], 4)
HOLES = np.array([[0, 1, 1, 0, 1], [0] * 5, [1] * 5], bool)


def _dilates():
    """Whether Keras's own transposed convolution takes a dilation on this CPU."""
    try:
        K.Conv1DTranspose(1, 2, dilation_rate=2)(tf.ones([1, 3, 1]))
    except tf.errors.InvalidArgumentError:
        return False
    return True


def twins(ours, theirs, x=X):
    ours(x), theirs(x[0][None])
    theirs.set_weights([w + 0.1 * normal(*w.shape) for w in theirs.get_weights()])
    ours.set_weights(theirs.get_weights())
    assert_like_each_row(ours, theirs, x)


@pytest.mark.parametrize(
    ("filters", "size", "strides", "dilation"),
    [
        (3, 3, 1, 1),
        (1, 4, 1, 1),
        (3, 4, 2, 1),
        (3, 5, 2, 1),
        (3, 2, 3, 1),
        (3, 1, 2, 1),
        pytest.param(3, 2, 1, 3, marks=pytest.mark.skipif(not _dilates(), reason="needs oneDNN")),
    ],
)
def test_the_transposed_convolution_equals_keras_s(filters, size, strides, dilation):
    options = {"dilation_rate": dilation, "activation": "tanh"}
    ours = L.SequenceConvTranspose(filters, size, strides, **options)
    twins(ours, K.Conv1DTranspose(filters, size, strides, "same", **options))


def test_up_sampling_equals_keras_s():
    twins(L.SequenceUpSampling(3), K.UpSampling1D(3))


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"groups": 1, "center": False}, {"groups": -1, "scale": False}],
    ids=str,
)
@pytest.mark.parametrize("step", [(4,), (3, 4)], ids=str)
def test_group_norm_equals_keras_s(options, step):
    x = rows([3, 0, 2, 6], *step)
    twins(
        L.SequenceGroupNorm(**options, epsilon=0.1), K.GroupNormalization(**options, epsilon=0.1), x
    )


def test_group_norm_is_exact_far_from_zero():
    x = rows([5000], 2)
    assert_close(L.SequenceGroupNorm(1)(x + 1000), L.SequenceGroupNorm(1)(x), 1e-3)


def test_spectral_norm_knows_the_output_axis_of_the_transposed_convolution():
    layer = L.SpectralNorm(L.SequenceConvTranspose(3, 2, 2))
    layer([L.SequenceWindowPool(1, 2)(X), X])
    matrix = np.moveaxis(layer.layer.kernel.numpy(), 1, 0).reshape(3, -1)
    assert_close(layer.sigma["kernel"], np.linalg.norm(matrix, 2), 1e-4)


@pytest.mark.parametrize("make", [lambda: L.SequenceConvTranspose(2, 3, 2), L.SequenceUpSampling])
def test_a_masked_skip_connection_keeps_its_places(make):
    x, layer = keras.Input((None, 4)), make()
    skip = K.Masking()(x)
    model = keras.Model(x, layer([L.SequenceWindowPool(1, 2)(skip), skip]))
    padded = normal(3, 5, 4) * HOLES[:, :, None]
    found, ragged = model(padded), tf.ragged.boolean_mask(padded, HOLES)
    np.testing.assert_array_equal(found._keras_mask, HOLES)
    assert_close(found[HOLES], layer([L.SequenceWindowPool(1, 2)(ragged), ragged]).values)


@pytest.mark.parametrize("form", ["ragged", "masked", "nested"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "dilation_rate": 2},
        {"kernel_size": 2, "padding_trainable": True},
        {"kernel_size": 4, "groups": 4},
        {"kernel_size": 1},
    ],
    ids=str,
)
def test_pieces_give_the_values_and_gradients_of_the_whole(options, form):
    layer = L.SequenceConv(4, padding="causal", return_state=True, **options)
    plain = L.SequenceConv(4, padding="causal", **options)
    layer.build(X.shape), plain.build(X.shape)
    plain.set_weights([normal(*w.shape) for w in plain.weights])
    layer.set_weights(plain.get_weights())

    def through(piece, state):
        if form == "masked":
            mask = tf.sequence_mask(piece.row_lengths())
            y, state = layer(with_mask(piece.to_tensor(np.nan), mask), initial_state=state)
            return piece.with_values(y[y._keras_mask]), state
        if form == "nested":
            y, state = layer(tf.RaggedTensor.from_row_lengths(piece, [3, 1]), initial_state=state)
            return y.values, state
        return layer(piece, initial_state=state)

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X.values)
        state, outputs = None, []
        for start, end in [(0, 1), (1, 1), (1, 3), (3, 9)]:
            y, state = through(X[:, start:end], state)
            outputs.append(y)
        both = [tf.concat(outputs, 1).values, plain(X).values]
        losses = [tf.reduce_sum(tf.sin(y)) for y in both]
    assert_close(*both)
    found, expected = (
        map(tf.convert_to_tensor, tape.gradient(loss, [X.values, *x.trainable_weights]))
        for loss, x in zip(losses, (layer, plain), strict=True)
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-4)


def test_the_state_is_the_last_inputs_oldest_first():
    x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    state = L.SequenceConv(1, 3, padding="causal", return_state=True)(x)[1]
    assert_close(state[:, :, 0], [[2, 3], [0, 4]])


def test_padded_words_go_onto_ragged_leaves():
    words = with_mask(tf.constant(normal(3, 5, 2)), tf.constant(HOLES))
    found = L.SequenceGather()([words, tf.ragged.constant([[-1, 2], [-1], [0]])])
    assert_close(found.values, np.stack([[0, 0], words[0, 4], [0, 0], words[2, 0]]))


def test_an_encoders_attention_mask_makes_the_rows_ragged():
    x, mask = keras.Input((None, 2)), keras.Input((None,), dtype="int32")
    model, values = keras.Model([x, mask], L.ToRagged()(x, mask=mask)), normal(3, 5, 2)
    assert_close(model([values, HOLES.astype("int32")]), tf.ragged.boolean_mask(values, HOLES))


@pytest.mark.slow
def test_under_xla_a_bad_index_or_length_gives_nan():
    @tf.function(jit_compile=True, autograph=False)
    def run(x, indices, mask):
        like = with_mask(tf.tile(x, [1, 2, 1]), mask)
        return L.SequenceGather()([x, indices]), L.SequenceUpSampling()([x, like])

    x = tf.ones([1, 2, 1])
    assert np.isfinite(run(x, tf.constant([[1]]), tf.constant([[True] * 3 + [False]]))[1]).all()
    for y in run(x, tf.constant([[2]]), tf.constant([[True] + [False] * 3])):
        assert np.isnan(y[0, 0]).all()


def test_integers_cannot_so_they_are_refused():
    run = tf.function(lambda *x: L.SequenceGather()(list(x)), jit_compile=True, autograph=False)
    with pytest.raises(ValueError, match="work on integers, in a function that XLA compiles"):
        run(tf.constant([[1, 2]]), tf.constant([[0]]))


def test_a_skip_connection_that_has_lost_its_mask_is_refused():
    x = keras.Input((None, 1))
    skip = K.Masking()(x)
    model = keras.Model(x, L.SequenceUpSampling()([L.SequenceWindowPool(1, 2)(skip), skip * 2.0]))
    with pytest.raises(ValueError, match="must keep the mask"):
        model(np.array([[[1.0], [2.0], [3.0], [0.0]]]))


def test_ids_of_another_length_name_the_row():
    with pytest.raises(tf.errors.InvalidArgumentError, match="first differ in row 1"):
        L.SequenceNest()([rows([1, 2, 1], 2), tf.ragged.constant([[0], [0], [0, 1]])])
