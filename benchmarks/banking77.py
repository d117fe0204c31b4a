"""`banking77.py TRAIN.csv TEST.csv`: small batches under `model.fit`, beside padded Conv1D.

Banking77 is by PolyAI (PolyAI-LDN/task-specific-datasets), under CC BY 4.0. The baseline is padded
both ways: to the longest text, as `TextVectorization` gives it, and to the longest of each batch.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import csv
import sys
from typing import Any

import keras
import numpy as np
import release
import tensorflow as tf
from keras import layers
from timing import header, row, seconds

import tfops

EPOCHS = 5


def read(path: str) -> tuple[list[str], list[str]]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def make_model(words: int, package: Any) -> keras.Model:
    """Kim's CNN, on the layers of `package`, or with None, on Keras's."""
    conv = package.layers.SequenceConv if package else layers.Conv1D
    pool = package.layers.SequencePool if package else layers.GlobalMaxPooling1D
    ids = keras.Input((None,), dtype="int64", ragged=bool(package))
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
    longest = int(tf.reduce_max(vectorize(train[0]).row_lengths()))
    forms = {
        "tfops": lambda x: x,
        "0.1.0": lambda x: x,
        "Conv1D, padded by batch": lambda x: x.to_tensor(),
        "Conv1D, padded to the longest": lambda x: x.to_tensor(shape=[None, longest]),
    }

    def batches(texts: list[str], names: list[str], form: Any) -> tf.data.Dataset:
        """Shuffled once and cached, so that every contender trains on the same batches."""
        dataset = tf.data.Dataset.from_tensor_slices(
            (vectorize(texts), list(map(classes.index, names)))
        )
        dataset = dataset.shuffle(len(texts), seed=0, reshuffle_each_iteration=False).ragged_batch(
            64
        )
        return dataset.map(lambda x, y: (form(x), y)).cache()

    packages = {"tfops": tfops, "0.1.0": release.load()}
    models = {name: make_model(vectorize.vocabulary_size(), packages.get(name)) for name in forms}
    data = {name: batches(*train, form) for name, form in forms.items()}
    times: dict[str, list[float]] = {name: [] for name in forms}
    for dataset in data.values():
        list(dataset)  # fill the caches
    # Keras's own first steps in a process belong to no contender.
    make_model(2, None).fit(np.ones((2, 2), int), np.ones(2), verbose=0)
    for _ in range(EPOCHS):
        for name, model in models.items():
            times[name].append(seconds(model.fit, data[name], shuffle=False, verbose=0))

    header("Model", "First epoch, s", "Later epochs, s", "Test accuracy")
    for name, model in models.items():
        _, accuracy = model.evaluate(batches(*test, forms[name]), verbose=0)
        row(name, times[name][0], np.median(times[name][1:]), accuracy)


if __name__ == "__main__":
    main(*sys.argv[1:])
