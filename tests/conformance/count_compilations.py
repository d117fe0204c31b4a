"""`count_compilations.py DIRECTORY JOB`: run the compiled kernels on 50 to 20,000 steps.

XLA dumps what it compiles there. It reads its flags once, so this needs a fresh process.
"""

import os
import sys
import tempfile

os.environ["XLA_FLAGS"] = f"--xla_dump_to={sys.argv[1]}"
os.environ["TFOPS_XLA"] = "1"

import keras
import numpy as np
import tensorflow as tf

import tfops
from tfops import layers

JOB = sys.argv[2]
x, parents = keras.Input((None, 64), ragged=True), keras.Input((None,), dtype="int32", ragged=True)
if JOB == "others":
    y = layers.SequenceConv(4, 2, strides=2)(layers.ShuffleChannel(2)(x))
    y = layers.SequenceWindowPool(strides=3, pool_type="mean")(
        layers.SequenceConv(4, 2, groups=2)(y)
    )
    y = layers.SequenceSoftmax()(layers.SequenceWindowPool(1, 2, "same")(y))
    y = layers.SpectralNorm(keras.layers.Dense(2))(layers.SequencePool("average")(y))
    model = keras.Model(x, y)
else:
    y = layers.SequenceConv(64, 3)(x)
    model = keras.Model([x, parents], layers.SequencePool()(layers.TreeConv(16)([y, parents])))
specs = [
    tf.RaggedTensorSpec([None, None, 64], ragged_rank=1),
    tf.RaggedTensorSpec([None, None], "int32"),
]


@tf.function(input_signature=specs, autograph=False)
def step(x, parents):
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        y = model(x if JOB == "others" else [x, parents], training=True)
    y = tf.nest.map_structure(lambda y: getattr(y, "values", y), y)
    return y, *tape.gradient(y, [x.values, *model.trainable_variables])


if JOB == "serve":
    with tempfile.TemporaryDirectory() as directory:
        tfops.export_saved_model(model, directory, jit_compile=True)
        loaded = tf.saved_model.load(directory)

rng = np.random.default_rng(0)
for total in np.geomspace(50, 20_000, 120).round().astype(int):
    rows = int(np.exp(rng.uniform(0, np.log(4 * total))))  # from one row to mostly empty ones
    lengths = rng.multinomial(total, np.ones(rows) / rows)
    batch = tf.RaggedTensor.from_row_lengths(rng.standard_normal((total, 64), "float32"), lengths)
    steps = np.arange(total) - np.repeat(batch.row_starts(), lengths)
    links = batch.with_values(rng.integers(-1, np.maximum(steps, 0)).astype("int32"))
    if JOB == "serve":
        loaded.serve([batch, links])
    else:
        step(batch, links)
