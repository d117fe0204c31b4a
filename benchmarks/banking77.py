"""`banking77.py TRAIN.csv TEST.csv`: small batches under `model.fit`, beside Keras's Conv1D.

Banking77 is by PolyAI (PolyAI-LDN/task-specific-datasets), under CC BY 4.0. The baseline gets
batches bucketed by length, and then shuffled batches that are padded to their longest text.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import csv
import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from timing import header, row, seconds

import tfops

EPOCHS = 5
BOUNDARIES = [7, 9, 11, 14, 18, 24, 32, 48]


def read(path: str) -> tuple[list[str], list[str]]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def make_model(words: int, ragged: bool) -> keras.Model:
    """Kim's CNN, on tfops's layers or on Keras's."""
    conv = tfops.layers.SequenceConv if ragged else layers.Conv1D
    pool = tfops.layers.SequencePool if ragged else layers.GlobalMaxPooling1D
    ids = keras.Input((None,), dtype="int64", ragged=ragged)
    x = layers.Embedding(words, 128)(ids)
    x = [pool()(conv(128, size, padding="same", activation="relu")(x)) for size in (3, 4, 5)]
    model = keras.Model(ids, layers.Dense(77, activation="softmax")(layers.Concatenate()(x)))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(train_path: str, test_path: str) -> None:
    keras.utils.set_random_seed(0)
    train, test = read(train_path), read(test_path)
    vectorize, classes = layers.TextVectorization(ragged=True), sorted(set(train[1]))
    vectorize.adapt(train[0])
    forms = {
        "tfops": lambda x: x.ragged_batch(64),
        "Conv1D, bucketed by length": lambda x: x.bucket_by_sequence_length(
            lambda ids, _: tf.size(ids), BOUNDARIES, [64] * (len(BOUNDARIES) + 1)
        ),
        "Conv1D, padded by batch": lambda x: x.padded_batch(64),
    }

    def batches(texts: list[str], names: list[str], form: Any) -> tf.data.Dataset:
        """Shuffled once, in the same order for every contender, and cached."""
        dataset = tf.data.Dataset.from_tensor_slices(
            (vectorize(texts), list(map(classes.index, names)))
        )
        dataset = dataset.shuffle(len(texts), seed=0, reshuffle_each_iteration=False)
        return form(dataset.map(lambda ids, y: (ids, y))).cache()  # `map` makes each row dense

    models = {name: make_model(vectorize.vocabulary_size(), name == "tfops") for name in forms}
    data = {name: batches(*train, form) for name, form in forms.items()}
    times: dict[str, list[float]] = {name: [] for name in forms}
    for dataset in data.values():
        list(dataset)  # fill the caches
    # Keras's own first steps in a process belong to no contender.
    make_model(2, False).fit(np.ones((2, 2), int), np.ones(2), verbose=0)
    for _ in range(EPOCHS):
        for name, model in models.items():
            times[name].append(seconds(model.fit, data[name], shuffle=False, verbose=0))

    header("Model", "First epoch, s", "Later epochs, s", "Test accuracy")
    for name, model in models.items():
        _, accuracy = model.evaluate(batches(*test, forms[name]), verbose=0)
        row(name, times[name][0], np.median(times[name][1:]), accuracy)


if __name__ == "__main__":
    main(*sys.argv[1:])
