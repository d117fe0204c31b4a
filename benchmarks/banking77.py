"""`banking77.py TRAIN.csv TEST.csv`: small batches under `model.fit`, beside padded Conv1D.

Banking77 is by PolyAI (PolyAI-LDN/task-specific-datasets), under CC BY 4.0. The baseline is padded
both ways: to the longest text, as `TextVectorization` gives it, and to the longest of each batch.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import csv
import sys
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfops

EPOCHS = 8


def read(path: str) -> tuple[list[str], list[str]]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def make_model(words: int, ragged: bool) -> keras.Model:
    conv = tfops.layers.SequenceConv if ragged else layers.Conv1D
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int64", ragged=ragged),
            layers.Embedding(words, 128),
            conv(256, 3, padding="same", activation="relu"),
            tfops.layers.SequencePool("max") if ragged else layers.GlobalMaxPooling1D(),
            layers.Dense(77, activation="softmax"),
        ]
    )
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

    models = {name: make_model(vectorize.vocabulary_size(), name == "tfops") for name in forms}
    data = {name: batches(*train, form) for name, form in forms.items()}
    times: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(EPOCHS):
        for name, model in models.items():
            start = time.perf_counter()
            model.fit(data[name], shuffle=False, verbose=0)
            times[name].append(time.perf_counter() - start)

    print(
        "| Model | First epoch, s | Later epochs, s | Over tfops | Accuracy |\n" + "|---" * 5 + "|"
    )
    for name, model in models.items():
        later, ours = (np.median(times[key][1:]) for key in (name, "tfops"))
        _, accuracy = model.evaluate(batches(*test, forms[name]), verbose=0)
        print(
            f"| {name} | {times[name][0]:.1f} | {later:.2f} | {later / ours:.2f} | {accuracy:.3f} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
