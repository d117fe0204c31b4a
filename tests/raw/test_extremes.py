"""Values and sizes at which arithmetic could go wrong with no error."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import assert_close, normal
from tfops import layers, raw

pytestmark = pytest.mark.usefixtures("op_by_op")


def column(*rows):
    return tf.ragged.constant(rows, "float32")[..., None]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_group_norm_takes_its_statistics_before_it_rounds(policy):
    layer, x = layers.SequenceGroupNorm(1, dtype=policy), column([70000, 60000], [4097, 4098])
    theirs = keras.layers.GroupNormalization(1, dtype=policy)(x.to_tensor())
    assert layer(x).dtype == theirs.dtype == layer(keras.Input((None, 1))).dtype
    assert_close(layer(x).values[:, 0], [1, -1, -1, 1], 5e-3)


@pytest.mark.parametrize("training", [False, True])
def test_group_norm_of_equal_values_is_zero(training):
    x = column([5, 5, 5], [7.3] * 3, [0.1] * 7, [1234.567] * 300)
    found = layers.SequenceGroupNorm(1, epsilon=1e-12)(x, training=training)
    assert_close(found.values, np.zeros((313, 1)), 1e-6)


SAME = {
    **{kind: layers.SequencePool(kind) for kind in ("mean", "sqrt", "sum", "max")},
    "softmax": layers.SequenceSoftmax(),
    "group_norm": layers.SequenceGroupNorm(1),
    "conv": layers.SequenceConv(2, 3),
}


@pytest.mark.parametrize("name", SAME)
def test_training_changes_no_bit(name):
    x = column([5, 5, 5], normal(7), normal(300))
    assert_close(SAME[name](x), SAME[name](x, training=True), 0)


@pytest.mark.usefixtures("gpu")
def test_a_gpu_that_is_only_visible_leaves_long_sums_exact():
    x = tf.RaggedTensor.from_row_lengths(tf.fill([10**6, 2], 0.1), [10**6])
    layer = layers.SequenceConv(2, 1)
    with tf.GradientTape() as tape:
        loss = 0.1 * tf.reduce_sum(layer(x, training=True).values)
    assert_close(tape.gradient(loss, layer.bias) / 1e5, [1, 1])
    assert_close(raw.sequence_pool(x, "sum") / 1e5, [[1, 1]])


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_a_shuffle_of_uniform_rows_is_that_of_the_dense_tensor(data_format, levels):
    x = normal(2, 6, 4)
    found = raw.shuffle_channel(
        tf.RaggedTensor.from_tensor(x, ragged_rank=levels), 2, data_format=data_format
    )
    assert_close(found.to_tensor(), raw.shuffle_channel(x, 2, data_format=data_format), 0)


@pytest.mark.parametrize("jit", [False, True])
def test_top_k_takes_the_two_zeros_for_equal(jit):
    x = column([-0.0, 1, 0.0])
    found = tf.function(lambda x: raw.sequence_top_k(x, 2), jit_compile=jit)(x)
    assert_close(found, [[[0], [1]]], 0)


def test_strides_whose_product_with_the_rows_passes_int32():
    stride, values = 2**24, np.arange(300, dtype="float32")[:, None]
    x = tf.RaggedTensor.from_row_lengths(values, [1] * 300)
    like = tf.RaggedTensor.from_row_lengths(tf.zeros(600), [2] * 300)
    long = layers.SequenceUpSampling(stride)([x, like])
    assert_close(long.values, values.repeat(2, 0), 0)
    options = {"strides": stride, "kernel_initializer": "ones"}
    assert_close(layers.SequenceConvTranspose(1, 2, **options)([x, like]), long, 0)
    assert_close(layers.SequenceConv(1, 2, **options)(long), 2 * x, 0)
    assert_close(layers.SequenceWindowPool(2, stride)(long), x, 0)
