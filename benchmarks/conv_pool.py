"""A training step of SequenceConvPool over that of the two layers, as the rows grow longer."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import shapes
import tensorflow as tf
from racing import race, stream_of
from timing import header, row
from workloads import normal

from tfops import layers

STEPS, LENGTHS = 10_000, (10, 30, 100, 200, 1000)


def measure(features: int, length: int) -> float:
    values = tf.constant(normal(STEPS + 100, features))

    def batch(number: int) -> tf.RaggedTensor:
        lengths = shapes.lengths(STEPS // length, length, number)
        return tf.RaggedTensor.from_row_lengths(values[: lengths.sum()], lengths)

    one = layers.SequenceConvPool(128, 5, activation="relu")
    two = keras.Sequential([layers.SequenceConv(128, 5, activation="relu"), layers.SequencePool()])
    for layer in (one, two):
        layer(batch(0))
    results = race({"one": stream_of(one, True, batch), "two": stream_of(two, True, batch)})
    return results["one"].warm / results["two"].warm


if __name__ == "__main__":
    header("Features", *(f"Rows of {length}" for length in LENGTHS))
    for features in (32, 128, 512):
        row(features, *(measure(features, length) for length in LENGTHS))
