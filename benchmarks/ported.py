"""`ported.py TRAIN.csv TEST.csv`: three plain Keras models, each beside its `remove_padding` copy.

The two text models train on Banking77 (PolyAI, CC BY 4.0), and the third on made-up signals. An
original trains on batches bucketed by length, and its copy on shuffled ones.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import sys
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from architectures import texts
from keras import layers, ops
from timing import header, row, seconds

import tfops

EPOCHS, BATCH = 5, 64


def text_cnn(words: int, classes: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int64"),
            layers.Embedding(words, 64),
            layers.Dropout(0.2),
            layers.Conv1D(128, 5, padding="same", activation="relu"),
            layers.Conv1D(128, 3, padding="same", activation="relu"),
            layers.GlobalMaxPooling1D(),
            layers.Dense(classes),
        ]
    )


def transformer(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int64")
    places = ops.cumsum(ops.ones_like(ids), 1)
    x = layers.Embedding(words, 64)(ids) + layers.Embedding(128, 64)(places)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32, dropout=0.1)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
    return keras.Model(ids, layers.Dense(classes)(layers.GlobalAveragePooling1D()(x)))


def residual_network(features: int, classes: int) -> keras.Model:
    x = start = keras.Input((None, features))
    for filters in (16, 32, 32):
        y = layers.Conv1D(filters, 7, strides=2, padding="same", use_bias=False)(x)
        y = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(y))
        y = layers.SeparableConv1D(filters, 5, padding="same", use_bias=False)(y)
        skip = layers.Conv1D(filters, 1, strides=2)(x)
        x = layers.ReLU()(layers.Add()([skip, layers.BatchNormalization(momentum=0.9)(y)]))
    return keras.Model(start, layers.Dense(classes)(layers.GlobalAveragePooling1D()(x)))


def signals() -> tuple[list[tuple[Any, Any]], int, int]:
    """A tone at one of six pitches, under noise of twice its height."""
    rng, sets = np.random.default_rng(0), []
    for count in (3000, 1000):
        lengths = np.clip(rng.lognormal(5.3, 0.6, count), 32, 2000).astype(int)
        classes = rng.integers(0, 6, count)
        rows = [
            np.sin((0.3 + 0.1 * c) * np.arange(n) + rng.uniform(0, 7)) + rng.normal(0, 2, n)
            for n, c in zip(lengths, classes, strict=True)
        ]
        values = np.concatenate(rows).astype("float32")[:, None]
        sets.append((tf.RaggedTensor.from_row_lengths(values, lengths), tf.constant(classes)))
    return sets, 1, 6


def batches(x: tf.RaggedTensor, y: tf.Tensor, bucketed: bool) -> tf.data.Dataset:
    """Eight buckets, each with as many rows. The batches are cached, so each epoch is alike."""
    rows = tf.data.Dataset.range(len(y)).shuffle(len(y), 0).map(lambda i: (x[i], y[i]))
    bounds = np.unique(np.quantile(x.row_lengths(), np.arange(1, 8) / 8).astype(int) + 1).tolist()
    if bucketed:
        sizes = [BATCH] * (len(bounds) + 1)
        found = rows.bucket_by_sequence_length(lambda x, _: tf.shape(x)[0], bounds, sizes).cache()
    else:
        found = rows.ragged_batch(BATCH).cache()
    return found.apply(tf.data.experimental.assert_cardinality(len(list(found))))


def compiled(model: keras.Model) -> keras.Model:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-3), loss, metrics=["accuracy"])
    return model


def measure(make: Any, data: Any) -> None:
    (train, test), *sizes = data
    keras.utils.set_random_seed(0)
    original = compiled(make(*sizes))
    copy = compiled(tfops.remove_padding(original))
    runs = [(model, batches(*train, model is original), []) for model in (original, copy)]
    for _ in range(EPOCHS):
        for model, dataset, times in runs:
            times.append(seconds(model.fit, dataset, shuffle=False, verbose=0))
    scored = (original, copy, compiled(tfops.remove_padding(original)))
    scores = [x.evaluate(batches(*test, x is original), verbose=0)[1] for x in scored]
    ratios = np.divide(runs[1][2], runs[0][2])
    row(make.__name__.replace("_", " "), *scores, ratios[0], np.median(ratios[1:]))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "In `.*`, these layers read padding")
    warm = compiled(text_cnn(2, 2))  # Keras's first steps in a process belong to neither
    warm.fit(np.ones((2, 2), int), np.ones(2), verbose=0)
    accuracies = ("Accuracy: original", "Copy", "Copy of the trained original")
    header("Model", *accuracies, "Copy's time over the original's: first epoch", "Later epochs")
    banking = texts(sys.argv[1:3], by_sentence=False)
    measure(text_cnn, banking)
    measure(transformer, banking)
    measure(residual_network, signals())
