"""OnPadded keeps its arguments in line, and hands back no padding as real steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers as L

from tests.helpers import assert_close, assert_like_each_row, normal, rows
from tfops._keras.private import with_mask
from tfops.layers import OnPadded, SpectralNorm, ToPadded

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.filterwarnings("ignore:Layer .*does not support masking"),
]
X = rows([3, 0, 1, 4], 4)


class Gated(keras.Layer):
    """Its second argument has a number for each step."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, gates):
        return x * gates[:, :, None]


def masked(mask, seed):
    """With zeros as padding, since Keras's attention reads it for a query that may see no key."""
    values = normal(*mask.shape, 4, seed=seed) * mask[:, :, None]
    return with_mask(tf.constant(values), tf.constant(mask))


def allowed(a, b):
    return tf.constant(normal(len(a), a.shape[1], b.shape[1]) > -0.5)


def attention():
    return L.MultiHeadAttention(2, 3)


# name: (the layer, a call of it for the masks of the queries, the values, and the keys)
CALLS = {
    "attention_mask": (
        attention,
        lambda f, a, b, c: f(masked(a, 0), masked(b, 1), attention_mask=allowed(a, b)),
    ),
    "shared_attention_mask": (
        lambda: SpectralNorm(attention()),
        lambda f, a, b, c: f(masked(a, 0), masked(b, 1), attention_mask=allowed(a, b)[:1]),
    ),
    "unmasked_key": (
        attention,
        lambda f, a, b, c: f(masked(a, 0), masked(b, 1), key=tf.constant(normal(*b.shape, 4))),
    ),
    "masked_key": (attention, lambda f, a, b, c: f(masked(a, 0), masked(b, 1), key=masked(c, 2))),
    "causal": (attention, lambda f, a, b, c: f(masked(a, 0), masked(b, 1), use_causal_mask=True)),
    "two_masks": (L.Multiply, lambda f, a, b, c: f([masked(a, 0), masked(a | ~a, 1)])),
    "own_layer": (Gated, lambda f, a, b, c: f(masked(a, 0), tf.constant(normal(*a.shape)))),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=6, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(seed=st.integers(0, 1000), steps=st.integers(2, 6), keys=st.integers(2, 6))
@pytest.mark.slow
def test_with_any_masks_it_equals_the_plain_layer(name, seed, steps, keys):
    make, call = CALLS[name]
    rng, layer = np.random.default_rng(seed), OnPadded(make(), follows_mask=make is Gated)
    masks = [rng.random((3, n)) < 0.6 for n in (steps, keys)]
    masks.append(rng.permuted(masks[1], axis=1))
    found, expected = (call(f, *masks) for f in (layer, layer.layer))
    assert_close(found, expected * masks[0][:, :, None])


def test_an_unknown_layer_takes_no_dense_argument_in_line_with_masked_steps():
    with pytest.raises(ValueError, match=r"may have padding of its own.*`follows_mask=True`"):
        CALLS["own_layer"][1](OnPadded(Gated()), *[np.eye(3, dtype=bool)] * 3)


def test_with_nothing_to_keep_in_line_the_real_steps_still_come_first():
    class Numbered(keras.Layer):
        def call(self, x, mask=None):
            return tf.cumsum(tf.ones_like(x), 1)

    y = OnPadded(Numbered())(masked(np.array([[False, True, True]]), 0))
    assert_close(y[0, :, 0], [0, 1, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.Conv1DTranspose(2, 3, 2),
        L.UpSampling1D,
        L.ZeroPadding1D,
        lambda: keras.Sequential([L.Conv1D(2, 3)]),
    ],
)
def test_a_layer_that_changes_the_number_of_steps_is_refused(make):
    for x in (X, keras.Input((None, 4), ragged=True), masked(np.eye(4, dtype=bool), 0)):
        with pytest.raises(ValueError, match=r"`layer` must keep the steps.*gives other steps"):
            OnPadded(make())(x)


def test_so_is_one_that_gives_the_steps_of_another_ragged_argument():
    class Second(keras.Layer):
        def call(self, x, y):
            return y + 0

    with pytest.raises(ValueError, match="must keep the steps"):
        OnPadded(Second())(X, rows([1, 2, 3, 1], 4))
    assert OnPadded(Second())(X, tf.ones([4, 2, 4])).shape == (4, 2, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda q, v, k: OnPadded(attention())(q, v, k),
        lambda q, v, k: OnPadded(L.GroupQueryAttention(2, 2, 1))(q, value=v, key=k),
        lambda q, v, k: OnPadded(L.AdditiveAttention())([q, v, k]),
    ],
)
def test_keys_and_values_must_be_as_many(call):
    query, value = rows([2, 2], 4), rows([3, 1], 4)
    assert call(query, value, rows([3, 1], 4, seed=1)).shape[0] == 2
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"`key` must.*\[1 3\] instead of \[3 1\]"
    ):
        call(query, value, rows([1, 3], 4))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`key` must have as many"):
        call(query, ToPadded()(value), ToPadded()(rows([1, 3], 4)))


@pytest.mark.slow
def test_a_stateful_layer_carries_each_row_on():
    x = keras.Input((None, 4), batch_size=2, ragged=True)
    model = keras.Model(x, OnPadded(L.LSTM(3, stateful=True, return_state=True))(x)[1])
    whole, pieces = L.LSTM(3), [rows([3, 1], 4), rows([0, 2], 4)]
    whole.build((None, None, 4))
    whole.set_weights(model.get_weights())
    model(pieces[0])
    expected = [whole(row[None])[0] for row in tf.concat(pieces, 1)]
    assert_close(model.predict_on_batch(pieces[1]), np.stack(expected))


def test_a_convolution_that_follows_its_mask_is_taken():
    class Masked(L.Conv1D):
        def call(self, x, mask=None):
            return super().call(x if mask is None else x * tf.cast(mask, x.dtype)[:, :, None])

    class Renamed(L.Conv1D):
        pass

    layer = OnPadded(Masked(2, 3, padding="same"))
    assert_like_each_row(layer, layer.layer, X)
    with pytest.raises(ValueError, match="must follow a mask"):
        OnPadded(Renamed(2, 3))
