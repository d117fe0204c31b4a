"""SequenceConv, SequencePool, RaggedReshape and PerStep, on ragged and on masked input."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests import references
from tests.axes import added
from tests.helpers import (
    as_list,
    assert_close,
    assert_like_each_row,
    normal,
    plain,
    rows,
    serve_without_tfops,
)
from tfops.layers import PerStep, RaggedReshape, SequenceConv, SequencePool, TreeConv

pytestmark = pytest.mark.usefixtures("op_by_op")

LENGTHS = [5, 0, 1, 12, 2, 7, 6]


@pytest.mark.parametrize("padding", ["same", "valid", "causal"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(("strides", "dilation"), [(1, 1), (2, 1), (3, 1), (1, 2), (1, 3)])
@pytest.mark.slow
def test_equals_conv1d_on_each_row(padding, size, strides, dilation):
    options = {
        "strides": strides,
        "dilation_rate": dilation,
        "padding": padding,
        "activation": "tanh",
    }
    ours, theirs = (
        SequenceConv(3, size, **options),
        L.Conv1D(3, size, bias_initializer="ones", **options),
    )
    x = rows(LENGTHS, 2)
    ours.build(x.shape), theirs.build(x.shape)
    ours.set_weights(theirs.get_weights())
    theirs.set_weights(ours.get_weights())
    shortest = (size - 1) * dilation + 1 if padding == "valid" else 1
    assert_like_each_row(ours, theirs, x, shortest)


def test_context_start_and_trainable_padding():
    layer, x = SequenceConv(3, 4, context_start=-2, padding_trainable=True), rows(LENGTHS, 2)
    layer.build(x.shape)
    assert [weight.name for weight in layer.weights] == ["kernel", "bias", "padding_data"]
    layer.padding_data.assign(normal(3, 2))
    kernel, _, padding = layer.get_weights()
    assert_close(
        layer(x), references.sequence_conv(as_list(x), kernel.reshape(8, 3), padding, 4, -2)
    )


def pooled(ids, *layers):
    x = L.Embedding(
        5, 4, mask_zero=True, embeddings_initializer=lambda shape, dtype: normal(*shape)
    )(ids)
    for layer in layers:
        x = layer(x)
    return x


@added(
    options=[
        {},
        {"strides": 2},
        {"padding": "valid"},
        {"padding": "causal"},
        {"padding_trainable": True},
    ],
    pool_type=["average", "max", "last"],
)
@pytest.mark.slow
def test_padding_never_changes_the_pooled_vector(options, pool_type):
    ids = keras.Input((None,), dtype="int32")
    layers = [
        SequenceConv(6, 2, bias_initializer="ones", **options),
        PerStep(L.Dense(4, bias_initializer="ones")),
        SequenceConv(4, 3),
        RaggedReshape((2, 2)),
        SequencePool(pool_type),
    ]
    model = keras.Model(ids, pooled(ids, *layers))
    expected = model(tf.ragged.constant([[1, 2]]))
    assert np.abs(expected).min() > 0
    assert_close(model(np.array([[1, 2]])), expected)
    padded = np.array([[1, 2, 0, 0, 0], [0, 0, 0, 1, 2], [0, 1, 0, 2, 0], [0] * 5])
    assert_close(model.predict(padded, verbose=0), [*[expected[0]] * 3, np.zeros((2, 2))])
    assert_close(model(tf.ragged.constant([[0, 0, 1, 2]])), expected)


@pytest.mark.parametrize(
    ("strides", "expected_mask"), [(1, [[0, 1, 1, 1], [1, 0, 0, 0]]), (2, [[1, 1], [1, 0]])]
)
def test_padded_output_mask_and_gradient(strides, expected_mask):
    mask = np.array([[0, 1, 1, 1], [1, 0, 0, 0]], bool)
    x = tf.constant(np.where(mask[..., None], normal(2, 4, 3), np.nan))
    x._keras_mask = tf.constant(mask)
    layer = SequenceConv(2, 3, strides=strides, bias_initializer="ones")
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        found, expected = layer(x), layer(tf.ragged.boolean_mask(x, mask)).values
    np.testing.assert_array_equal(found._keras_mask, expected_mask)
    assert_close(found[found._keras_mask], expected)
    assert not found[~found._keras_mask].numpy().any()
    for source in (x, layer.kernel):
        assert_close(
            tape.gradient(found, source), tf.convert_to_tensor(tape.gradient(expected, source))
        )


@pytest.mark.slow
@pytest.mark.full
def test_nested_rows_train_with_fit():
    words = tf.ragged.constant([[[1, 2], [], [3]], [], [[4, 4, 1]]])
    model = keras.Sequential(
        [
            keras.Input((None, None), dtype="int32", ragged=True),
            L.Embedding(5, 4),
            SequenceConv(4, 2, strides=2),
            PerStep(L.Dense(3)),
            SequencePool("average"),
            SequenceConv(2, 2),
            SequencePool("sum"),
        ]
    )
    embed, conv, dense, pool, upper, total = model.layers
    sentences = pool(dense(conv(embed(words.values))))
    assert_close(model(words), total(upper(words.with_values(sentences))))
    model.compile("adam", "mse")
    losses = model.fit(words, np.ones((3, 2)), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda **k: SequenceConv(2, 3, bias_initializer="ones", **k),
        lambda **k: PerStep(L.Dense(2, bias_initializer="ones"), **k),
        lambda **k: RaggedReshape((3, 1), **k),
        lambda **k: SequencePool(**k),
    ],
)
def test_activity_regularizer_counts_real_steps(make, padded):
    layer, x = make(activity_regularizer=keras.regularizers.L2(0.5)), rows([3, 0, 1], 3)
    expected = 0.5 * tf.reduce_sum(layer(x) ** 2) / 3
    if padded:
        layer(x.to_tensor(7.0), mask=tf.sequence_mask(x.row_lengths()))
    assert_close(layer.losses, [expected])


def test_per_step_passes_training_and_sees_only_real_steps():
    x = rows([30, 0, 10], 3)
    dropout = PerStep(keras.Sequential([L.Identity(), L.Dropout(0.5)]))
    assert_close(dropout(x), x, 0)
    assert 0.3 < np.mean(dropout(x, training=True).values == 0) < 0.7
    layer = PerStep(L.BatchNormalization(momentum=0.0))
    layer(x.to_tensor(100.0), mask=tf.sequence_mask(x.row_lengths()), training=True)
    assert_close(layer.layer.moving_mean, np.mean(x.values, 0))


@pytest.mark.slow
@pytest.mark.full  # the examples train, reload and serve these layers too
def test_every_layer_trains_together_and_reloads(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, 48) * (np.arange(48) % 7 > 0)
    ids = tf.RaggedTensor.from_row_lengths(rng.integers(0, 6, lengths.sum()), lengths)
    parents = ids.with_values([rng.integers(-1, i) if i else -1 for n in lengths for i in range(n)])
    labels = np.array([float(3 in row) for row in ids.to_list()])

    inputs = [
        keras.Input((None,), dtype=x.dtype.name, ragged=True, name=name)
        for name, x in (("ids", ids), ("parents", parents))
    ]
    x = SequenceConv(8, 3, activation="relu")(L.Embedding(6, 8)(inputs[0]))
    x = SequencePool()(TreeConv(8)([x, inputs[1]]))
    model = keras.Model(inputs, tfops.layers.SpectralNorm(L.Dense(1))(x))
    model.compile(keras.optimizers.Adam(0.03), keras.losses.BinaryCrossentropy(from_logits=True))
    losses = model.fit([ids, parents], labels, batch_size=10, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.3 * losses[0]

    model.save(tmp_path / "model.keras")
    expected = model.predict([ids, parents], verbose=0)
    assert_close(keras.saving.load_model(tmp_path / "model.keras")([ids, parents]), expected)
    tfops.export_saved_model(model, tmp_path / "served")
    batches = [slice(0, 1), slice(1, 4), slice(0, 48), slice(0, 0)]
    jobs = [
        (tmp_path / "served", plain("ids", ids[s]) | plain("parents", parents[s])) for s in batches
    ]
    for outputs, batch in zip(serve_without_tfops(jobs, tmp_path), batches, strict=True):
        assert_close(outputs["output_0"], expected[batch])
