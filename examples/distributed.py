"""Train a ragged model on several devices with `tf.distribute`.

    python examples/distributed.py one        # one device
    python examples/distributed.py mirrored   # every GPU, or two logical CPUs
    python examples/distributed.py workers    # in each process that TF_CONFIG describes

All three reach the same weights. Keras's `fit` can't distribute ragged batches, so this is a loop.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import argparse
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops.layers import SequenceConv, SequencePool, SpectralNorm, TreeConv

GLOBAL_BATCH = 16


def make_strategy(kind: str) -> tf.distribute.Strategy:
    if kind == "one":
        return tf.distribute.get_strategy()
    if kind == "workers":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if tf.config.list_physical_devices("GPU"):
        return tf.distribute.MirroredStrategy()
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def make_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
    """Random trees, labelled by whether they hold the id 3. Each worker reads its own share."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 7, 10 * GLOBAL_BATCH)
    ids = tf.RaggedTensor.from_row_lengths(rng.integers(0, 8, lengths.sum(), "int32"), lengths)
    parents = ids.with_values(
        [int(rng.integers(i)) if i else -1 for n in lengths for i in range(n)]
    )
    labels = tf.cast(tf.reduce_any(ids == 3, axis=1), "float32")[:, None]
    dataset = tf.data.Dataset.from_tensor_slices(((ids, parents), labels))
    dataset = dataset.shard(context.num_input_pipelines, context.input_pipeline_id)
    return dataset.batch(context.get_per_replica_batch_size(GLOBAL_BATCH), drop_remainder=True)


def make_model() -> keras.Model:
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = SequenceConv(8, 3, activation="tanh")(keras.layers.Embedding(8, 8)(ids))
    x = SequencePool("average")(TreeConv(8, activation="tanh")([x, parents]))
    return keras.Model((ids, parents), SpectralNorm(keras.layers.Dense(2))(x))


def train(strategy: tf.distribute.Strategy) -> keras.Model:
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model, optimizer = make_model(), keras.optimizers.SGD(0.5)
        optimizer.build(model.trainable_variables)

    def step(inputs: Any, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(inputs, training=True)
            losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
            loss = tf.nn.compute_average_loss(losses, global_batch_size=GLOBAL_BATCH)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    @tf.function(autograph=False)
    def distributed_step(batch: Any) -> tf.Tensor:
        return strategy.reduce("sum", strategy.run(step, batch), axis=None)

    for number, batch in enumerate(strategy.distribute_datasets_from_function(make_dataset)):
        print(f"step {number}: loss {float(distributed_step(batch)):.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["one", "mirrored", "workers"])
    parser.add_argument("--weights", help="an .npz file for the final weights")
    arguments = parser.parse_args()
    trained = train(make_strategy(arguments.kind))
    if arguments.weights:
        np.savez(arguments.weights, *trained.get_weights())
