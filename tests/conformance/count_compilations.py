"""`count_compilations.py DIRECTORY train|serve`: run the kernels over a doubling of the length.

XLA dumps what it compiles there. It reads its flags once, so this needs a fresh process.
"""

import os
import sys
import tempfile

os.environ["XLA_FLAGS"] = f"--xla_dump_to={sys.argv[1]}"

import keras
import numpy as np
import tensorflow as tf

import tfops
from tfops import layers

x, parents = keras.Input((None, 64), ragged=True), keras.Input((None,), dtype="int32", ragged=True)
y = layers.SequenceConv(64, 3)(layers.ShuffleChannel(2)(x))
y = layers.TreeConv(4)([y, parents])
pooled = layers.SpectralNorm(keras.layers.Dense(2))(layers.SequencePool()(y))
model = keras.Model([x, parents], [pooled, layers.SequenceConv(4, 2, strides=2)(y)])


@tf.function(
    input_signature=[
        tf.RaggedTensorSpec([None, None, 64], ragged_rank=1),
        tf.RaggedTensorSpec([None, None], "int32"),
    ],
    autograph=False,
)
def step(x, parents):
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        pooled, strided = model([x, parents])
        y = tf.reduce_sum(pooled) + tf.reduce_sum(strided.values)
    return y, *tape.gradient(y, [x.values, *model.trainable_variables])


with tempfile.TemporaryDirectory() as directory:
    tfops.export_saved_model(model, directory)
    loaded = tf.saved_model.load(directory)

rng = np.random.default_rng(0)
for total in range(513, 1024, 3):
    rows = int(np.exp(rng.uniform(0, np.log(4 * total))))  # from one row to mostly empty ones
    lengths = rng.multinomial(total, np.ones(rows) / rows)
    batch = tf.RaggedTensor.from_row_lengths(rng.standard_normal((total, 64), "float32"), lengths)
    links = batch.with_values([int(rng.integers(-1, i)) for n in lengths for i in range(n)])
    if sys.argv[2] == "serve":
        loaded.serve([batch, links])
    else:
        step(batch, links)
