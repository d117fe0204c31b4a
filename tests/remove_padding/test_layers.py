"""Each of Keras's layers and operators gives, in the copy, what it gives on a row alone."""

import keras
import numpy as np
import pytest
from keras import layers as K
from keras import ops

from tests.axes import added, only
from tests.helpers import rows
from tests.remove_padding.oracle import assert_same_on_each_row, ported
from tfops import layers as L

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
]


class Gate(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=(1, 1, shape[-1]))

    def call(self, x):
        return x * ops.sigmoid(x * self.scale)


def squeezed(x):
    return K.Dense(x.shape[-1], "sigmoid")(K.GlobalAveragePooling1D()(x))


def with_state(x):
    _, *state = K.LSTM(3, return_state=True)(x)
    return K.LSTM(3, return_sequences=True)(x, initial_state=state)


def shared(x):
    dense, conv = K.Dense(4), K.Conv1D(4, 2)
    return dense(K.GlobalMaxPooling1D()(conv(dense(conv(x)))))


def nested(x):
    start = keras.Input(x.shape[1:])
    block = keras.Model(start, start + K.Conv1D(4, 3, padding="causal")(start))
    return keras.Sequential([K.Dense(2), K.GlobalMaxPooling1D()])(block(block(x)))


# Each keeps the number of steps and of features, so that they can follow each other.
KEEPING = {
    "conv": lambda x: K.Conv1D(4, 4, padding="same", activation="tanh", dilation_rate=2)(x),
    "causal": lambda x: K.Conv1D(4, 3, padding="causal", use_bias=False)(x),
    "dense": lambda x: K.Dense(4, "gelu")(x),
    "einsum": lambda x: K.EinsumDense("abc,cd->abd", (x.shape[1], 4), bias_axes="d")(x),
    "ellipsis": lambda x: K.EinsumDense("...c,cd->...d", 4)(x),
    "dropouts": lambda x: K.SpatialDropout1D(0.5)(K.GaussianNoise(1.0)(K.Dropout(0.5)(x))),
    "noise_shape": lambda x: K.AlphaDropout(0.5)(K.Dropout(0.5, (None, None, 1))(x)),
    "batch_norm": lambda x: K.BatchNormalization(axis=2)(x),
    "norms": lambda x: K.RMSNormalization()(K.UnitNormalization()(K.LayerNormalization()(x))),
    "norm_axis": lambda x: K.LayerNormalization(axis=2)(K.Rescaling([1, 2, 3, 4], 1)(x)),
    "statistics": lambda x: K.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])(x),
    "group_norm": lambda x: K.GroupNormalization(2)(x),
    "activations": lambda x: K.Softmax()(K.PReLU(shared_axes=[1])(K.Activation("swish")(1 * x))),
    "softmax": lambda x: K.Softmax(axis=1)(K.LeakyReLU()(1 * x)),
    "merging": lambda x: K.Average()([K.Maximum()([x, K.Dense(4)(x)]), K.Subtract()([x, -x])]),
    "operators": lambda x: 2 / (1 + x**2) - ops.tanh(x) * np.arange(4, dtype="float32"),
    "features": lambda x: ops.concatenate([x[..., :1], ops.split(x, [1], -1)[1]], -1),
    "centred": lambda x: x - ops.mean(x, 1, keepdims=True) + ops.max(x, -1, keepdims=True),
    "excited": lambda x: K.Multiply()([x, squeezed(x)]),
    "excited_row": lambda x: x * K.GlobalMaxPooling1D(keepdims=True)(x),
    "cumsum": lambda x: ops.cumsum(x, 1) / ops.cumsum(ops.ones_like(x), 1),
    "distributed": lambda x: K.TimeDistributed(keras.Sequential([K.Dense(2), K.Dense(4)]))(x),
    "reshape": lambda x: K.Reshape((-1, 4))(K.Permute((1, 3, 2))(K.Reshape((-1, 2, 2))(x))),
    "gru": lambda x: K.GRU(4, return_sequences=True)(x),
    "both_ways": lambda x: K.Bidirectional(K.LSTM(2, return_sequences=True))(x),
    "attention": lambda x: K.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    "luong": lambda x: K.Attention()([x, K.Dense(4)(x)]),
    "ours": lambda x: L.OnPadded(K.SimpleRNN(4, return_sequences=True))(L.SequenceConv(4, 2)(x)),
}
CHANGING = {
    "valid": lambda x: K.Conv1D(4, 2)(x),
    "strided": lambda x: K.Conv1D(4, 4, 3, "same")(x),
    "depthwise": lambda x: K.DepthwiseConv1D(3, 2, "same", 2)(K.Dense(2)(x)),
    "separable": lambda x: K.SeparableConv1D(4, 2, depth_multiplier=3, activation="relu")(x),
    "transposed": lambda x: K.Conv1DTranspose(4, 3, 2, "same")(x),
    "transposed_valid": lambda x: K.Conv1DTranspose(4, 5, 2, activation="tanh")(x),
    "window_pools": lambda x: K.AveragePooling1D(3, 1, "same")(K.MaxPooling1D(2, 2, "same")(x)),
    "up": lambda x: K.UpSampling1D(3)(x),
    "ends": lambda x: K.Cropping1D((2, 1))(K.ZeroPadding1D((1, 3))(x)),
    "slices": lambda x: x[:, 1:] - x[:, :-1],
}
ENDING = {
    "max": lambda x: K.GlobalMaxPooling1D()(x),
    "mean": lambda x: K.GlobalAveragePooling1D(keepdims=True)(x),
    "ends_of_rows": lambda x: x[:, 0] + x[:, -1],
    "attention_pool": lambda x: ops.sum(x * ops.softmax(K.Dense(1)(x), 1), 1),
    "lstm": lambda x: K.LSTM(3, go_backwards=True)(x),
    "tags": lambda x: K.Dense(3, "softmax")(x),
}
OTHERS = {
    "grouped": lambda x: K.Conv1D(6, 3, groups=2)(x),
    "adaptive": lambda x: K.AdaptiveMaxPooling1D(1)(x),
    "first_steps": lambda x: x[:, :5],
    "scores": lambda x: K.Activation("softmax")(K.Dot((2, 1))([x, squeezed(x)])),
    "sum_of_scores": lambda x: ops.sum(ops.sum(x, 2), 1),
    "repeated": lambda x: K.Concatenate()([x, K.GlobalAveragePooling1D(keepdims=True)(x) + x]),
    "state": with_state,
    "shared": shared,
    "nested": nested,
    "own_mask": lambda x: K.GlobalAveragePooling1D()(x, mask=x[:, :, 0] > -0.5),
}
CASES = KEEPING | CHANGING | ENDING | OTHERS


def model_of(body, length=None):
    x = keras.Input((length, 4), name="x")
    return keras.Model(x, body(x))


@added(name=CASES)
def test_each_layer(name):
    assert_same_on_each_row(model_of(CASES[name]))


@added(name=only(CASES, lambda name: name in ("einsum", "attention", "batch_norm", "nested")))
def test_a_fixed_length(name):
    copy = assert_same_on_each_row(model_of(CASES[name], 12), (12, 12), inputs=["x"])
    assert copy(rows([5, 20], 4)).shape[0] == 2


@pytest.mark.parametrize(
    ("size", "stride", "padding", "extra"),
    [
        *((1, 3, "valid", None), (4, 1, "valid", None), (4, 3, "valid", 2), (3, 2, "valid", 0)),
        *((3, 2, "same", 0), (5, 3, "same", 1), (4, 3, "same", 2), (2, 4, "same", 3)),
    ],
)
def test_each_padding_of_a_transposed_convolution(size, stride, padding, extra):
    layer = K.Conv1DTranspose(2, size, stride, padding, extra)
    assert_same_on_each_row(model_of(layer), (1, 4))


def embedded(rng):
    ids = keras.Input((None,), dtype="int32")
    return ids, K.Embedding(6, 4, mask_zero=bool(rng.integers(2)))(ids)


@added(seed=only(range(60), lambda seed: seed < 8))
def test_a_random_model(seed):
    rng = np.random.default_rng(seed)
    start, x = embedded(rng) if rng.integers(2) else [keras.Input((None, 4))] * 2
    for _ in range(rng.integers(2, 6)):
        if rng.random() < 0.3:
            x = CHANGING[rng.choice(list(CHANGING))](x)
        else:
            y = KEEPING[rng.choice([x for x in KEEPING if x != "ours"])](x)
            x = K.Add()([x, y]) if rng.integers(2) else y
    model = keras.Model(start, ENDING[rng.choice(list(ENDING))](x))
    assert_same_on_each_row(model, rng.integers(30, 45, 3))


def test_own_layers_that_treat_each_step_alone():
    model = model_of(lambda x: K.Lambda(lambda y: y[:, :, ::2], name="half")(Gate()(x)))
    assert_same_on_each_row(model, per_step=[Gate, "half"])


REFUSED = {
    "Flatten `bad`.*GlobalMaxPooling1D": lambda x: K.Flatten(name="bad")(x),
    "Gate `bad`.*`per_step`": lambda x: Gate(name="bad")(x),
    "Lambda `bad`.*OnPadded": lambda x: K.Lambda(lambda y: y, name="bad")(x),
    "keep the number of steps": lambda x: K.Reshape((-1, 8))(x),
    "stay on axis 1": lambda x: K.Permute((2, 1))(x),
    "shared_axes": lambda x: K.PReLU()(x),
    "an `axis` of features": lambda x: K.LayerNormalization(axis=[1, 2])(x),
    "Concatenate .* end to end": lambda x: K.Concatenate(axis=1)([x, x]),
    "channels_last": lambda x: K.Conv1D(2, 2, data_format="channels_first")(x),
    "SequencePositions": lambda x: x + np.ones((12, 4), "float32"),
    "across the steps or the rows": lambda x: x - ops.mean(x),
    "Transpose .*may mix the steps": lambda x: ops.transpose(x, (0, 2, 1)),
    "attention_mask": lambda x: K.MultiHeadAttention(1, 2)(x, x, attention_mask=np.eye(12)[None]),
    "its activation": lambda x: K.Dense(2, lambda y: ops.softmax(y, 1))(x),
    "Dense .*axis 1": lambda x: K.Dense(2)(x[:, :, 0]),
    "give them no weights": lambda x: K.EinsumDense("abc,bcd->abd", (12, 2))(x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        ported(model_of(REFUSED[message], 12), inputs="x")
