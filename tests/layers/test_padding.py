"""ToPadded, ToRagged, OnPadded, and the warning of a lost mask."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.helpers import as_list, assert_close, assert_like_each_row, normal, rows
from tfops.layers import (
    OnPadded,
    PerStep,
    SequenceConv,
    SequencePool,
    SequenceSoftmax,
    SequenceTopK,
    SpectralNorm,
    ToPadded,
    ToRagged,
)

pytestmark = pytest.mark.usefixtures("op_by_op")

X = rows([3, 0, 1, 4], 4)
NESTED = tf.RaggedTensor.from_row_lengths(X, [3, 0, 1])
IDS = np.array([[1, 2, 3, 0], [0, 4, 0, 1]])
slow = pytest.mark.slow


def symbolic(x):
    return keras.Input(x.shape[1:], dtype=x.dtype.name, ragged=isinstance(x, tf.RaggedTensor))


@pytest.mark.parametrize(
    ("x", "pad_value", "expected"),
    [
        ([["a"], []], 0, [[b"a", b""], [b"", b""]]),
        ([["a"], []], "?", [[b"a", b"?"], [b"?", b"?"]]),
        ([[0, 1], [0]], -1, [[0, 1], [0, -1]]),
        ([[False], []], True, [[False, True], [True, True]]),
    ],
)
def test_to_padded_and_back(x, pad_value, expected):
    padded = ToPadded(2, pad_value=pad_value)(x := tf.ragged.constant(x))
    assert padded.numpy().tolist() == expected
    assert ToRagged()(padded).to_list() == x.to_list()


def test_nested_rows_there_and_back():
    assert_close(ToPadded()(NESTED).values, X.to_tensor(), 0)
    x = symbolic(NESTED)
    model = keras.Model(x, ToRagged()(ToPadded(5)(x)))
    assert model.output.shape == (None, None, None, 4)
    assert_close(model(NESTED), NESTED, 0)


def test_to_ragged_combines_with_tensorflows_own_rows():
    x = ToRagged()(L.Embedding(5, 2, mask_zero=True)(IDS))
    assert (x + rows([3, 2], 2)).row_lengths().numpy().tolist() == [3, 2]


@pytest.mark.parametrize("attend", [lambda x: L.Attention()([x, x]), lambda x: L.GRU(2)(x)])
@pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")
@slow
def test_keras_layers_get_the_mask_of_to_padded_in_a_reloaded_model(attend, tmp_path):
    x = symbolic(X)
    keras.Model(x, attend(ToPadded()(x))).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    alone = model(X[:1])
    assert_close(model(X)[:1, : alone.shape[1]], alone)


def stacked():
    return keras.Sequential([L.GRU(3, return_sequences=True) for _ in range(2)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.Bidirectional(L.LSTM(3, return_sequences=True)),
        lambda: L.GRU(3, return_sequences=True, go_backwards=True),
        lambda: L.Bidirectional(
            L.SimpleRNN(3, return_sequences=True, go_backwards=True),
            backward_layer=L.SimpleRNN(3, return_sequences=True),
        ),
        lambda: SpectralNorm(L.SimpleRNN(3, return_sequences=True, go_backwards=True)),
        stacked,
    ],
    ids=["bidirectional", "backwards", "both", "normalised", "stacked"],
)
@slow
def test_on_padded_equals_the_layer_on_each_row(make):
    layer = OnPadded(make())
    assert_like_each_row(layer, layer.layer, X)


@slow
def test_states_come_back_dense_even_when_as_wide_as_the_longest_row():
    lstm, start = L.LSTM(4, return_sequences=True, return_state=True), tf.constant(normal(4, 4))
    x, state = symbolic(X), symbolic(start)
    model = keras.Model([x, state], OnPadded(lstm)(x, initial_state=[state, state]))
    assert [y.ragged for y in model.outputs] == [True, False, False]
    found = model([X, start])
    for i in (0, 2, 3):
        expected = lstm(X[i][None], initial_state=[start[i : i + 1]] * 2)
        for y, alone in zip(found, expected, strict=True):
            assert_close(y[i], alone[0])
    assert_close(found[1][1], start[1])


@pytest.mark.parametrize("by_name", [False, True])
@slow
def test_attention_from_one_batch_to_another(by_name, tmp_path):
    memory, attention = rows([2, 5, 1, 3], 6), L.MultiHeadAttention(2, 3)
    x, m = symbolic(X), symbolic(memory)
    layer = OnPadded(attention)
    y = layer(value=m, query=x) if by_name else layer(x, m)
    keras.Model([x, m], y).save(tmp_path / "model.keras")
    pairs = zip(as_list(X), as_list(memory), strict=True)
    expected = [attention(q[None], v[None])[0] if len(q) else q for q, v in pairs]
    assert_close(keras.saving.load_model(tmp_path / "model.keras")([X, memory]), expected)
    y, scores = layer(X, memory, return_attention_scores=True)
    assert (tuple(y.shape), tuple(scores.shape)) == ((4, None, 4), (4, 2, 4, 5))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"as many rows.*1 instead of 4"):
        layer(X, memory[:1])


def test_a_dense_query_over_ragged_rows():
    query, layer = tf.constant(normal(4, 2, 4)), OnPadded(L.Attention())
    assert_close(layer([query, X])[2], layer.layer([query[2:3], X[2][None]])[0])


@slow
def test_nested_rows_with_a_state_for_each():
    layer, start = OnPadded(L.GRU(2, return_sequences=True, return_state=True)), rows([3, 0, 1], 2)
    nested, expected = layer(NESTED, initial_state=start), layer(X, initial_state=start.values)
    for found, wanted in zip(nested, expected, strict=True):
        assert_close(found.values, wanted)
    with pytest.raises(tf.errors.InvalidArgumentError, match="outer levels"):
        layer(NESTED, initial_state=rows([2, 1, 1], 2))


@slow
def test_masked_input_keeps_its_places_and_its_mask():
    model = keras.Sequential(
        [L.Embedding(5, 2, mask_zero=True), OnPadded(L.LSTM(3, return_sequences=True))]
    )
    found = model(IDS)
    np.testing.assert_array_equal(found._keras_mask, IDS > 0)
    assert_close(found[1, 1::2], model(np.array([[4, 1]]))[0])


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@slow
def test_a_recurrent_layer_on_no_steps(lengths):
    found = tf.function(OnPadded(L.LSTM(3)))(rows(lengths, 4))
    assert_close(found, np.zeros((len(lengths), 3)))


def test_a_backward_layer_inside_a_model_is_refused():
    with pytest.raises(ValueError, match="OnPadded of its own"):
        OnPadded(keras.Sequential([L.GRU(2, go_backwards=True, return_sequences=True)]))


def test_per_step_with_a_model_of_several_inputs():
    a, b = keras.Input((4,)), keras.Input((), dtype="int32")
    inner = keras.Model([a, b], L.Add()([a, L.Embedding(8, 4)(b)]))
    ids = X.with_values(tf.range(8))
    assert_close(PerStep(inner)([X, ids]), X.with_values(inner([X.values, ids.values])))


def test_per_step_takes_a_mask_from_any_input_and_refuses_two_that_differ():
    embed, layer = L.Embedding(5, 2, mask_zero=True), PerStep(L.Multiply())
    found = layer([tf.ones([2, 4, 2]), embed(IDS)])
    np.testing.assert_array_equal(found._keras_mask, IDS > 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="same mask"):
        layer([embed(IDS), embed(IDS[::-1])])


def pooled(between):
    ids = keras.Input((None,), dtype="int32")
    x = between(L.Embedding(5, 2, mask_zero=True, name="words")(ids))
    return keras.Model(ids, SequencePool("average", name="pool")(x))


@pytest.mark.parametrize(
    "between", [lambda x: x + SequenceConv(2, 3)(x), lambda x: x[:, 1:], keras.ops.tanh]
)
def test_a_lost_mask_is_refused_and_to_ragged_mends_it(between):
    with pytest.raises(ValueError, match="`pool` must keep the mask of `words`"):
        pooled(between)(IDS)
    model = pooled(lambda x: between(ToRagged()(x)))
    assert_close(model(IDS)[1:], model(np.array([[4, 1]])))


def as_model(function, kind, shape=(None, 2), dtype="float32"):
    x = keras.Input(shape, dtype=dtype)
    model = keras.Model(x, function(x))
    return keras.Sequential([model]) if kind == "sequential" else model


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
@pytest.mark.parametrize("kind", ["functional", "sequential"])
@pytest.mark.parametrize("inner", ["encoder", "head"])
def test_a_lost_mask_is_refused_across_models(inner, kind):
    embed, pool = L.Embedding(5, 2, mask_zero=True, name="words"), SequencePool(name="pool")

    def encode(ids):
        return keras.ops.tanh(embed(ids))

    first = as_model(encode, kind, (None,), "int32") if inner == "encoder" else encode
    second = as_model(pool, kind) if inner == "head" else pool
    with pytest.raises(ValueError, match="`pool` must keep the mask of `words`"):
        as_model(lambda ids: second(first(ids)), "functional", (None,), "int32")(IDS)


def attend(x):
    return L.MultiHeadAttention(2, 3)(x, x)


class Own(keras.Layer):
    """With a loss and a count of its calls."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.calls = tf.Variable(0)

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        self.add_loss(tf.constant(100.0))
        self.calls.assign_add(1)
        return x + 0


@pytest.mark.filterwarnings("ignore:Layer .*does not support masking")
def test_on_padded_around_steps_of_several_axes():
    inner = [L.Conv1D(4, 1), L.Conv1D(4, 3, padding="causal"), L.Reshape((-1, 2, 2))]
    model = keras.Sequential([*inner, L.TimeDistributed(L.GlobalMaxPooling1D())])
    assert_like_each_row(OnPadded(model), model, X)


def test_on_padded_runs_a_vouched_layer_once():
    layer = OnPadded(Own(), follows_mask=True)
    layer(X)
    assert [float(loss) for loss in layer.losses] == [100]
    assert int(layer.layer.calls) == 1


@slow
def test_a_wrapped_models_losses_reach_fit():
    x = keras.Input((None, 4), ragged=True)
    model = keras.Model(x, OnPadded(keras.Sequential([Own(), L.SimpleRNN(1)]))(x))
    model.compile("sgd", "mse")
    assert model.fit(X, np.zeros((X.shape[0], 1)), verbose=0).history["loss"][0] >= 100


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (SequenceSoftmax, "it with no wrapper"),
        (lambda: SequenceConv(2, 3), "it with no wrapper"),
        (lambda: keras.Sequential([L.Dense(3), L.LSTM(3)]), "`OnPadded`"),
        (lambda: as_model(attend, "", (None, 4)), "`OnPadded`"),
    ],
)
def test_per_step_names_what_a_layer_over_rows_needs(make, advice):
    with pytest.raises(ValueError, match=f"reads along a row, use {advice}"):
        PerStep(make())(X)


def test_padded_nested_rows_are_refused_with_the_way_back():
    padded = ToPadded()(NESTED)
    with pytest.raises(ValueError, match=r"After `ToPadded`.*put `ToRagged`"):
        SequencePool()(padded)
    assert_close(SequencePool()(ToRagged()(padded)), SequencePool()(NESTED))


def test_a_mask_that_has_done_its_work_is_not_missed():
    """Any warning fails a test."""
    assert pooled(SequenceTopK(2))(IDS).shape == (2, 2)
