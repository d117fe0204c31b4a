"""The layers that lengthen, normalise, pick from and nest rows."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

from tests import references
from tests.helpers import as_list, assert_close, assert_like_each_row, normal, rows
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


@pytest.mark.parametrize(("size", "strides"), [(5, 2), (2, 3)])
def test_valid_padding_equals_keras_s(size, strides):
    twins(
        L.SequenceConvTranspose(3, size, strides, padding="valid"),
        K.Conv1DTranspose(3, size, strides),
    )


def with_random_weights(layer):
    layer.build(X.shape)
    layer.set_weights([normal(*w.shape) for w in layer.weights])
    return layer


def test_integer_padding_follows_the_formulas():
    for size, strides, dilation, p in itertools.product([1, 4], [1, 3], [1, 2], [0, 1, 3, 8]):
        options = {"strides": strides, "dilation_rate": dilation, "padding": p, "use_bias": False}
        conv = with_random_weights(L.SequenceConv(2, size, **options))
        filter = conv.kernel.numpy().reshape(-1, 2)
        expected = references.sequence_conv(as_list(X), filter, None, size, 0, strides, dilation, p)
        assert_close(conv(X), expected)
        assert conv.compute_output_shape((1, 6, 4)) == (1, *expected[3].shape)

        q = max(strides, dilation) - 1
        up = with_random_weights(L.SequenceConvTranspose(2, size, output_padding=q, **options))
        sizes = (strides, dilation, p, q)
        expected = references.sequence_conv_transpose(as_list(X), up.kernel.numpy(), None, *sizes)
        assert_close(up(X), expected)
        assert up.compute_output_shape((1, 6, 4)) == (1, *expected[3].shape)


def test_like_brings_back_the_steps_that_a_pool_dropped():
    x = tf.ragged.constant([[1.0, 2.0, 3.0, 4.0, 5.0], [6.0]])[..., None]
    found = L.SequenceUpSampling()([L.SequenceWindowPool(2)(x), x])
    assert found[..., 0].to_list() == [[2, 2, 4, 4, 0], [0]]


def test_like_goes_on_with_the_bias():
    layer = L.SequenceConvTranspose(1, 2, 2, kernel_initializer="ones", bias_initializer="ones")
    found = layer([tf.ragged.constant([[[3.0]], []], ragged_rank=1), rows([3, 1])])
    assert found[..., 0].to_list() == [[4, 4, 1], [1]]


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_like_undoes_any_integer_padding_and_takes_no_more(padding):
    x, options = rows(range(14), 4), {"strides": 2, "padding": padding}
    down, up = L.SequenceConv(4, 6, **options), L.SequenceConvTranspose(4, 6, **options)
    assert up([down(x), x]).row_lengths().numpy().tolist() == list(range(14))
    with pytest.raises(tf.errors.InvalidArgumentError, match="`like` must have at most"):
        up([down(x), L.SequencePad((0, 1))(x)])


def test_a_nan_that_like_cuts_off_reaches_no_gradient():
    layer, x = L.SequenceConvTranspose(1, 2, 2), tf.ragged.constant([[1.0, np.nan]])[..., None]
    with tf.GradientTape() as tape:
        y = layer([x, rows([2])]).values
    assert_close(tape.gradient(y, layer.kernel), np.ones((2, 1, 1)))


def test_a_step_that_like_cuts_off_never_wraps_around():
    layer = L.SequenceConvTranspose(1, 1, 2**24, kernel_initializer="ones")
    assert layer([tf.ones([1, 300, 1]), tf.ones([1, 2])]).numpy().tolist() == [[[1], [0]]]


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
        like = with_mask(tf.tile(x, [1, 3, 1]), mask)
        return L.SequenceGather()([x, indices]), L.SequenceUpSampling()([x, like])

    x = tf.ones([1, 2, 1])
    assert np.isfinite(run(x, tf.constant([[1]]), tf.constant([[True] * 5 + [False]]))[1]).all()
    for y in run(x, tf.constant([[2]]), tf.constant([[True] * 6])):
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


@pytest.mark.parametrize("padded", list(itertools.product([False, True], repeat=2)), ids=str)
def test_a_last_word_with_no_pieces_is_kept(padded):
    pieces, ids = tf.ragged.constant([[9, 1, 2, 3], []]), tf.ragged.constant([[-1, 0, 0, 2], []])
    if padded[0]:
        pieces, ids = pieces.to_tensor(), ids.to_tensor(-1)
    words = rows([4, 1], 2)
    if padded[1]:
        words = with_mask(words.to_tensor(), tf.sequence_mask([4, 1]))
    found = L.SequenceNest()([pieces, ids, words])
    assert found.to_list() == [[[1, 2], [], [3], []], [[]]]
    assert {x.dtype for x in found.nested_row_splits} == {tf.int64}


def test_words_that_have_lost_their_mask_are_refused():
    pieces, ids, words = (keras.Input((None,), dtype="int32") for _ in range(3))
    like = K.Embedding(3, 2, mask_zero=True)(words) * 2.0
    model = keras.Model([pieces, ids, words], L.SequenceNest()([pieces, ids, like]))
    with pytest.raises(ValueError, match="must keep the mask"):
        model([np.array([[1]]), np.array([[0]]), np.array([[1, 0]])])


def test_nested_rows_take_like_and_are_unnested_again():
    x = tf.ragged.constant([[["a", "b"], ["c"]], []])
    ids, like = tf.ragged.constant([[[0, 0], [1]], []]), tf.ragged.constant([[[7, 7], [7] * 3], []])
    nested = L.SequenceNest()([x, ids, like])
    assert nested.to_list() == [[[[b"a", b"b"], []], [[], [b"c"], []]], []]
    assert L.SequenceUnnest()(nested).to_list() == x.to_list()


def test_samples_that_are_packed_in_a_row_stay_apart():
    samples, conv = rows([2, 3, 1], 4), L.SequenceConv(2, 3)
    inputs = [keras.Input((None, 4), ragged=True), keras.Input((None,), dtype="int32", ragged=True)]
    model = keras.Model(inputs, L.SequenceUnnest()(conv(L.SequenceNest()(inputs))))
    ids = tf.ragged.constant([[0, 0, 1, 1, 1], [0]])
    assert_close(
        model([ids.with_values(samples.values), ids]), ids.with_values(conv(samples).values)
    )
