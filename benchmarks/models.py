"""Three whole models, each on ragged rows and in Keras alone on batches bucketed by length.

Each first step is timed in a fresh process, so that it finds no other's traces.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import shapes
import tensorflow as tf
from keras import layers
from timing import header, row, seconds

import tfops

WORDS, CLASSES, PADDING, BATCHES, ROUNDS = 10_000, 10, 1.1, 6, 7


class Ragged:
    """The parts from which the models are built."""

    ragged, masked = True, False
    step = tfops.layers.PerStep
    conv = tfops.layers.SequenceConv

    def depthwise(self, width: int, size: int) -> keras.Layer:
        return self.conv(width, size, groups=width)

    def mean(self) -> keras.Layer:
        return tfops.layers.SequencePool("mean")

    def conv_max(self, x: Any, size: int) -> Any:
        return tfops.layers.SequenceConvPool(128, size, activation="relu")(x)


class TwoLayers(Ragged):
    def conv_max(self, x: Any, size: int) -> Any:
        return tfops.layers.SequencePool("max")(self.conv(128, size, activation="relu")(x))


class Bucketed:
    """With no mask, which is the fastest, though the padding then counts in norms and pools."""

    ragged, masked = False, False
    mean = layers.GlobalAveragePooling1D

    def step(self, layer: keras.Layer) -> keras.Layer:
        return layer

    def conv(self, *sizes: int, **options: Any) -> keras.Layer:
        return layers.Conv1D(*sizes, padding="same", **options)

    def depthwise(self, width: int, size: int) -> keras.Layer:
        return layers.DepthwiseConv1D(size, padding="same")

    def conv_max(self, x: Any, size: int) -> Any:
        return layers.GlobalMaxPooling1D()(self.conv(128, size, activation="relu")(x))


def text_cnn(parts: Any, ids: Any) -> Any:
    x = layers.Embedding(WORDS, 128, mask_zero=parts.masked)(ids)
    return layers.Concatenate()([parts.conv_max(x, size) for size in (3, 4, 5)])


def residual(parts: Any, ids: Any) -> Any:
    x = layers.Embedding(WORDS, 64, mask_zero=parts.masked)(ids)
    for dilation in (1, 2, 4, 8):
        y = parts.conv(64, 3, dilation_rate=dilation)(x)
        y = layers.Activation("relu")(parts.step(layers.BatchNormalization())(y))
        x = layers.Add()([x, y])
    return parts.mean()(x)


def conformer(parts: Any, ids: Any) -> Any:
    """Two of the Conformer's convolution modules (Gulati et al., arXiv:2005.08100)."""
    x = layers.Embedding(WORDS, 144)(ids)
    for _ in range(2):
        y = parts.step(layers.Dense(288))(parts.step(layers.LayerNormalization())(x))
        y = parts.step(layers.Lambda(keras.activations.glu))(y)
        y = parts.step(layers.BatchNormalization())(parts.depthwise(144, 31)(y))
        x = layers.Add()([x, parts.step(layers.Dense(144))(layers.Activation("swish")(y))])
    return parts.mean()(x)


# name: (the body, our parts, rows in a batch, their average length)
MODELS = {
    "Text CNN": (text_cnn, Ragged, 64, 200),
    "Text CNN, with SequenceConv then SequencePool": (text_cnn, TwoLayers, 64, 200),
    "Dilated residual network": (residual, Ragged, 32, 500),
    "Conformer blocks": (conformer, Ragged, 16, 400),
}


def build(body: Callable[..., Any], parts: Any) -> keras.Model:
    ids = keras.Input((None,), dtype="int32", ragged=parts.ragged)
    model = keras.Model(ids, layers.Dense(CLASSES)(body(parts, ids)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_weights)
    return model


def batch(ragged: bool, rows: int, mean: int, number: int) -> tuple[Any, tf.Tensor]:
    """A bucket's rows are alike, so its padding adds only a tenth to the real steps."""
    rng = np.random.default_rng(number)
    lengths = shapes.lengths(rows, mean + number % 7 - 3, number)
    shape = lengths.sum() if ragged else (rows, round(lengths.mean() * PADDING))
    ids = tf.constant(rng.integers(0, WORDS, shape), tf.int32)
    labels = tf.constant(rng.integers(0, CLASSES, rows))
    return tf.RaggedTensor.from_row_lengths(ids, lengths) if ragged else ids, labels


def specs(ragged: bool) -> tuple[tf.TypeSpec, tf.TypeSpec]:
    ids = (tf.RaggedTensorSpec if ragged else tf.TensorSpec)([None, None], tf.int32)
    return ids, tf.TensorSpec([None], tf.int64)


def custom_loop(model: keras.Model, ragged: bool) -> Callable[[list[Any]], None]:
    @tf.function(input_signature=specs(ragged))
    def step(ids: Any, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = model.loss(labels, model(ids, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

    def run(batches: list[Any]) -> None:
        for given in batches:
            step(*given)

    return run


def fit(model: keras.Model, ragged: bool) -> Callable[[list[Any]], float]:
    """The time from the first step's start to the last one's end, without `fit`'s set-up."""

    def run(batches: list[Any]) -> float:
        marks: list[float] = []
        clock = keras.callbacks.LambdaCallback()
        clock.on_train_batch_begin = lambda *_, **__: marks.append(time.perf_counter())
        data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs(ragged))
        data = data.apply(tf.data.experimental.assert_cardinality(len(batches))).prefetch(BATCHES)
        model.fit(data, shuffle=False, verbose=0, callbacks=[clock])
        return time.perf_counter() - marks[0]

    return run


def first_step(name: str, side: str) -> float:
    body, ours, rows, mean = MODELS[name]
    parts = ours() if side == "tfops" else Bucketed()
    warm_up = build(
        lambda _, ids: layers.GlobalMaxPooling1D()(layers.Embedding(WORDS, 4)(ids)), Bucketed
    )
    custom_loop(warm_up, False)([batch(False, 2, 8, 0)])  # TensorFlow's own first-time costs
    loop = custom_loop(build(body, parts), parts.ragged)
    return seconds(loop, [batch(parts.ragged, rows, mean, 0)])


def measure(name: str) -> None:
    body, ours, rows, mean = MODELS[name]
    commands = [[sys.executable, __file__, name, side] for side in ("Keras", "tfops")]
    first = np.median([[float(subprocess.check_output(x)) for x in commands] for _ in range(3)], 0)
    sides = [(build(body, parts()), parts.ragged) for parts in (Bucketed, ours)]
    loops, fits = ([way(*side) for side in sides] for way in (custom_loop, fit))

    def data(start: int, count: int) -> list[list[Any]]:
        return [[batch(r, rows, mean, start + i) for i in range(count)] for _, r in sides]

    # The sides take turns at every batch, or in `fit` at every few, since a machine's speed drifts.
    turns = [list(map(seconds, loops, data(i, 1))) for i in range(1 + ROUNDS * BATCHES)]
    fitted = [
        [run(batches) for run, batches in zip(fits, data(100 + i * BATCHES, BATCHES), strict=True)]
        for i in range(1 + ROUNDS)
    ]
    ratios = [np.median([b / a for a, b in x]) for x in (turns[1:], fitted[1:], [first])]
    row(name, 1e3 * np.median(turns, 0)[0], *ratios)


def table() -> None:
    header("Model", "Keras's step, ms", "Custom loop", "`fit`", "First step, custom loop")
    for name in MODELS:
        measure(name)


if __name__ == "__main__":
    print(first_step(*sys.argv[1:])) if sys.argv[1:] else table()
