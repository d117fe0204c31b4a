"""One small eager call of each layer, as in a notebook: 8 rows of up to 20 steps, 32 features."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from timing import header, row, seconds
from workloads import normal

from tfops import layers

LENGTHS = [20, 3, 11, 7, 16, 1, 9, 13]
X = tf.RaggedTensor.from_row_lengths(normal(sum(LENGTHS), 32), LENGTHS)
PARENTS = (tf.ragged.range(LENGTHS) - 1) // 2


def calls() -> dict[str, Callable[[], Any]]:
    mask = tf.sequence_mask(LENGTHS)
    return {
        "SequenceConv": partial(layers.SequenceConv(32, 3), X),
        "SequenceConv, masked": partial(layers.SequenceConv(32, 3), X.to_tensor(), mask=mask),
        "SequencePool": partial(layers.SequencePool(), X),
        "TreeConv": partial(layers.TreeConv(32), [X, PARENTS]),
    }


if __name__ == "__main__":
    conv1d = partial(keras.layers.Conv1D(32, 3, padding="same"), X.to_tensor())
    header("Layer", "Conv1D, ms", "tfops over Conv1D")
    for name, call in calls().items():
        theirs, ours = np.median([[seconds(conv1d), seconds(call)] for _ in range(500)], 0)
        row(name, 1e3 * theirs, ours / theirs)
