"""A training step of two Transformer blocks in `OnPadded`: run once, and once for each length."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from timing import header, row, seconds

from tfops.layers import OnPadded, SequencePool

WIDTH = 64


def model(known: bool) -> keras.Model:
    x = padded = keras.Input((None, WIDTH))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x))
    blocks = keras.Model(padded, x if known else keras.ops.copy(x))  # tfops doesn't know `copy`
    ragged = keras.Input((None, WIDTH), ragged=True)
    result = keras.Model(ragged, SequencePool("mean")(OnPadded(blocks)(ragged)))
    result.compile("adam", "mse")
    return result


if __name__ == "__main__":
    header("Rows", "Longest", "Lengths", "Once, ms", "For each length", "First step")
    for rows, longest in [(32, 20), (32, 200), (256, 50)]:
        lengths = np.random.default_rng(0).integers(1, longest + 1, rows)
        x = tf.RaggedTensor.from_row_lengths(tf.random.normal([lengths.sum(), WIDTH]), lengths)
        y = tf.zeros([rows, WIDTH])
        runs = [functools.partial(model(known).train_on_batch, x, y) for known in (True, False)]
        steps = np.array([[seconds(run) for run in runs] for _ in range(20)])
        once, apart = np.median(steps[3:], 0)
        row(rows, longest, len(set(lengths)), 1e3 * once, apart / once, steps[0, 1] / steps[0, 0])
