"""Keras's normalisation layers on ragged rows: their training time bare, over that in `PerStep`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from timing import header, row, seconds
from workloads import normal

from tfops.layers import PerStep

WIDTHS = [16, 128, 512]


def training_step(layer: keras.Layer, x: tf.RaggedTensor) -> Callable[[Any], Any]:
    layer(x)

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, *x.shape[1:]], ragged_rank=1)])
    def step(x: tf.RaggedTensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            loss = tf.nn.l2_loss(layer(x, training=True).values)
        return tape.gradient(loss, [x.values, *layer.trainable_variables])

    step(x)
    return step


def ratio(kind: type[keras.Layer], features: int) -> float:
    lengths = np.random.default_rng(0).integers(20, 220, 64)
    x = tf.RaggedTensor.from_row_lengths(normal(lengths.sum(), features), lengths)
    steps = [training_step(layer, x) for layer in (kind(), PerStep(kind()))]
    bare, wrapped = np.median([[seconds(step, x) for step in steps] for _ in range(30)], 0)
    return bare / wrapped


if __name__ == "__main__":
    header("Layer", *(f"{features} features" for features in WIDTHS))
    for kind in (keras.layers.BatchNormalization, keras.layers.LayerNormalization):
        row(kind.__name__, *(ratio(kind, features) for features in WIDTHS))
