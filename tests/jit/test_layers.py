"""Every layer gives under `tfops.jit` its usual outputs, gradients, losses and state."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

import tfops
from tests.axes import only
from tests.conformance.layers import EDGES, PARENTS, SAMPLES, Sample
from tests.forked import run_forked
from tests.helpers import assert_close, flat, rows
from tfops import layers as L

pytestmark = pytest.mark.slow
X = rows([5, 0, 4, 1], 4)
NESTED = tf.RaggedTensor.from_row_splits(rows([2, 0, 5, 1], 4), np.array([0, 3, 3, 4]))
IDS = tf.ragged.constant([[1, 2, 0, 3], [], [0], [4, 4]])
PADDED_IDS = IDS.to_tensor()
NODES = rows([3, 0, 4], 4)


class AttentionPool(keras.Layer):
    """The layer of docs/custom-layers.md."""

    def build(self, input_shape):
        self.query = self.add_weight(shape=(input_shape[-1], 1))

    def call(self, x):
        weights = tfops.raw.sequence_softmax(x.with_flat_values(x.flat_values @ self.query))
        return tfops.raw.sequence_pool(x.with_flat_values(x.values * weights.values), "sum")

    def compute_output_shape(self, input_shape):
        return (input_shape[0], input_shape[-1])


def case(name, body, x=X, links=None):
    return Sample(name, lambda: body, x, links)


def masked(x):
    return K.Embedding(5, 4, mask_zero=True)(x)


def down(x, size=3):
    return L.SequenceConv(4, size, strides=2)(x)


def streamed(x):
    y, state = L.SequenceConv(4, 3, padding="causal", return_state=True)(x)
    return L.SequenceConv(2, 3, padding="causal")(y, initial_state=state)


def codec(x):
    """Both kinds of state, on rows that a stride of 2 divides."""
    x = L.SequenceUpSampling()(x)
    for layer in (
        L.SequenceConv(3, 5, strides=2, context_start=-3, return_state=True),
        L.SequenceConvTranspose(2, 6, 3, padding="causal", return_state=True),
    ):
        x = layer(x, initial_state=layer(x)[1])[0]
    return x


def padded_as_in_pytorch(x):
    up = L.SequenceConvTranspose(4, 5, 2, padding=1, output_padding=1)
    return up(L.SequenceConv(3, 2, strides=2, padding=2)(x))


def packed(x):
    ids = keras.ops.floor_divide(L.SequencePositions()(x), 2)
    return attend(x + L.SequenceUnnest()(L.SequenceConv(4, 2)(L.SequenceNest()([x, ids]))))


def block():
    x = keras.Input((4,))
    y = K.BatchNormalization()(K.Lambda(lambda x: x * tf.sigmoid(x))(K.Dense(4)(x)))
    return keras.Model(x, K.LayerNormalization()(x + y))


def two_blocks():
    x = start = keras.Input((None, 4))
    for _ in range(2):
        x = K.LayerNormalization()(x + K.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(start, x)


def dense_then_mean():
    return keras.Sequential([keras.Input((None, 4)), K.Dense(2), K.GlobalAveragePooling1D()])


def attend(x):
    return L.OnPadded(K.MultiHeadAttention(2, 2))(x, x)


def logarithm(x):
    """Filler of zeros would give an infinity, and a gradient of NaN."""
    squares = L.PerStep(K.Dense(4, "softplus"))(x)
    return L.PerStep(K.Dense(2))(K.Activation(keras.ops.log)(squares * squares))


FURTHER = [
    case("branches", lambda x: down(x) + L.SequenceWindowPool(2, padding="same")(x) * down(x, 1)),
    case("merged", lambda x: K.Add()([K.Concatenate()([x, x]), L.SequenceConv(8, 2)(x)])),
    case(
        "two_inputs", lambda xs: K.Maximum()([xs[0], K.Concatenate()([xs[1]] * 2)]), X, X[..., :2]
    ),
    case("down_and_up", lambda x: x + L.SequenceUpSampling()(down(x)), rows([4, 0, 2], 4)),
    case("transpose_like", lambda x: x * L.SequenceConvTranspose(4, 4, 2)([down(x), x])),
    case("valid", lambda x: L.SequenceWindowPool(2)(L.SequenceConv(3, 3, padding="valid")(x))),
    case("depthwise", lambda x: L.SequenceConv(4, 7, groups=4, activation="softmax")(x)),
    case("conv_max", lambda x: L.SequenceConvPool(3, 2, activation="gelu")(x)),
    case("slices", lambda x: x[:, 1:] - x[:, :-1]),
    case("state", streamed),
    case("codec", codec),
    case("nested_codec", codec, NESTED),
    case("pytorch", padded_as_in_pytorch),
    case("nested_pytorch", padded_as_in_pytorch, NESTED),
    case("going_on", lambda x: x + L.SequenceUpSampling()([L.SequenceWindowPool(2)(x), x])),
    case("packed", packed),
    case("cells", lambda xs: K.Multiply()(L.TreeLSTM(3, return_state=True)(xs)), NODES, PARENTS),
    case("activations", lambda x: K.Activation("softmax")(K.Activation("swish")(x[..., :3]))),
    case("logarithm", logarithm),
    case("own_layer", lambda x: AttentionPool()(x)),
    case("block", lambda x: L.PerStep(block())(x)),
    case("regularizer", lambda x: L.SequenceConv(2, 2, activity_regularizer=tf.reduce_mean)(x)),
    case("shuffle_rows", lambda x: L.ShuffleChannel(2)(x)),
    case("ids_with_mask", lambda x: L.SequencePool("mean")(down(masked(x))), IDS),
    case("mask_inside", lambda x: down(L.PerStep(K.Embedding(5, 4, mask_zero=True))(x)), IDS),
    case("padded_ids", lambda x: L.PerStep(K.BatchNormalization())(down(masked(x))), PADDED_IDS),
    case("padded_to_ragged", lambda x: attend(down(L.ToRagged()(masked(x)))), PADDED_IDS),
    case("blocks", lambda x: L.OnPadded(two_blocks())(down(x))),
    case("lstm", lambda x: L.OnPadded(K.Bidirectional(K.LSTM(2, return_sequences=True)))(x)),
    case("padded_gru", lambda x: K.GRU(2)(L.ToPadded()(masked(x))), IDS),
    case("padding_read", lambda x: K.GlobalMaxPooling1D()(L.ToPadded(pad_value=9)(down(x)))),
    case("nested", lambda x: down(L.SequencePool("mean")(down(x))), NESTED),
    case("nested_ids", lambda x: down(K.Embedding(5, 4)(x)), tf.cast(NESTED[..., 0] > 0, "int32")),
    case("nested_pad", lambda x: L.SequencePool("mean")(down(L.SequencePad()(x))), NESTED),
    case("nested_up", lambda x: x + L.SequenceUpSampling()([down(x), x]), NESTED),
    case("nested_expand", lambda x: x * L.SequenceExpand()([L.SequencePool()(x), x]), NESTED),
    case("nested_top_k", lambda x: L.ToRagged()(L.SequenceTopK(2)(x)), NESTED),
    case("nested_state", streamed, NESTED),
    case("nested_rnn", lambda x: L.OnPadded(K.SimpleRNN(2))(attend(x)), NESTED),
    case("nested_mean", lambda x: L.OnPadded(dense_then_mean())(x), NESTED[2:]),
    case("nested_norm", lambda x: L.PerStep(K.BatchNormalization())(x), NESTED),
    case("words", lambda xs: attend(L.SequencePool()(L.SequenceNest()(xs))), NODES, PARENTS * 0),
    case("tree_spectral", lambda xs: L.SpectralNorm(L.TreeConv(3))(xs), NODES, PARENTS),
    case("child_sum", lambda xs: L.TreePool("root")([L.TreeLSTM(3)(xs), xs[1]]), NODES, PARENTS),
    case(
        "tree_ids",
        lambda xs: L.TreePool()([masked(xs[0]), xs[1]]),
        tf.ones_like(PARENTS),
        PARENTS,
    ),
    case(
        "ragged_edges",
        lambda xs: L.TreeConv(2)(xs),
        rows([3, 1, 4], 4),
        tf.RaggedTensor.from_tensor(EDGES, [2, 0, 3]),
    ),
]


def step_of(model):
    def step(inputs):
        x = flat(keras.tree.flatten(inputs)[0])
        with tf.GradientTape() as tape:
            tape.watch([x] if x.dtype.is_floating else [])
            y = model(inputs, training=True)
            # Nothing but a tfops op may add up the steps.
            total = tf.sin(tf.cast(y, "float32") + 1)
            while isinstance(total, tf.RaggedTensor):
                total = total if total.flat_values.shape.rank > 1 else total[..., None]
                total = tfops.raw.sequence_pool(total, "sum")
            loss = tf.reduce_sum(total) + sum(model.losses)
        sources = [x] * x.dtype.is_floating + model.trainable_variables
        found = tape.gradient(loss, sources, unconnected_gradients="zero")
        gradients = list(map(tf.convert_to_tensor, found))
        first = keras.tree.flatten(inputs)[0]
        if x.dtype.is_floating and isinstance(first, tf.RaggedTensor):
            gradients[0] = first.with_flat_values(gradients[0])
        return [y, loss, *gradients]

    return step


def agree(sample):
    model = sample.model()
    start, step = model.get_weights(), step_of(model)
    tf.config.run_functions_eagerly(True)
    try:
        expected, state = step(sample.inputs()), model.get_weights()
    finally:
        tf.config.run_functions_eagerly(False)
    model.set_weights(start)
    found = tfops.jit(step)(sample.inputs())
    for pair in zip([*found, *model.get_weights()], [*expected, *state], strict=True):
        assert_close(*pair, 1e-4)


ALL = pytest.mark.parametrize("sample", SAMPLES + FURTHER, ids=str)
no_mask_warnings = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


# These are slow to compile, and share their mechanisms with other cases.
SLOWEST = {
    *("child_sum", "blocks", "words", "ragged_edges", "tree_spectral", "nested_state", "lstm"),
    *("nested_rnn", "ids_with_mask", "padded_gru", "tree_edges", "nested_top_k", "tree_ids"),
    *("nested_ids", "nested_up", "nested_expand", "nested_norm", "nested_mean", "mask_inside"),
    *("branches", "state", "padded_ids", "tree_coding", "transpose_like", "regularizer", "block"),
    *("spectral_ragged", "on_padded", "conv_grouped", "tree_parent", "tree_pool", "own_layer"),
    *("tree_root", "down_and_up", "spectral_operator", "spectral_gru", "padding_read", "valid"),
    *("nested_codec", "nested_pytorch", "pytorch", "going_on", "packed", "cells"),
    *("tree_lstm", "nested_pad", "padded_to_ragged", "nested"),
}


@pytest.mark.parametrize("sample", only(SAMPLES + FURTHER, lambda x: str(x) not in SLOWEST))
@no_mask_warnings
@pytest.mark.long
def test_compiled(sample):
    agree(sample)


@ALL
@no_mask_warnings
@pytest.mark.full
@pytest.mark.usefixtures("uncompiled")
def test_with_every_index_checked(sample):
    agree(sample)


@pytest.mark.parametrize("lengths", [[], [0, 0], [64], [30, 35]], ids=str)
def test_no_rows_no_steps_and_no_filler(lengths):
    layers = [L.SequenceConv(4, 3, strides=2), L.PerStep(K.BatchNormalization()), L.SequencePool()]
    agree(case("", keras.Sequential(layers), rows(lengths, 4)))


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["nested_up", "tree_pool"], id="some"),
        pytest.param([], id="all", marks=pytest.mark.full),
    ],
)
@pytest.mark.long
def test_other_lengths_compile_nothing(names, tmp_path):
    output = run_forked(Path(__file__).with_name("count_compilations.py"), tmp_path, *names)
    counts = json.loads(output.splitlines()[-1])
    assert counts == dict.fromkeys(names or map(str, SAMPLES + FURTHER), 1)
