"""`architectures.py TRAIN.csv TEST.csv FILE.conllu [MODEL...]`: the example's models and twins.

The classifiers train on Banking77 (PolyAI, CC BY 4.0), and the tagger on a treebank of Universal
Dependencies, of which every fifth sentence is held out. A twin is padded to each batch's longest.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import itertools
import re
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import keras
import numpy as np
import padded_twins
import tensorflow as tf
from banking77 import read
from timing import header, row, seconds

import tfops
from examples import architectures, tagger

EPOCHS, SEEDS, BATCH = 8, 2, 64
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
Data = tuple[list[tuple[Any, Any]], int, int]  # training and test sets, words, classes


def texts(paths: list[str], by_sentence: bool) -> Data:
    train, test = map(read, paths)
    vectorize, classes = keras.layers.TextVectorization(ragged=True), sorted(set(train[1]))
    vectorize.adapt(train[0])

    def ids(texts: list[str]) -> tf.RaggedTensor:
        if not by_sentence:
            return vectorize(texts)
        parts = [re.split(r"(?<=[.?!])\s+", text.strip()) for text in texts]
        sentences = vectorize(list(itertools.chain(*parts)))
        return tf.RaggedTensor.from_row_lengths(sentences, list(map(len, parts)))

    sets = [(ids(x), tf.constant(list(map(classes.index, y)))) for x, y in (train, test)]
    return sets, vectorize.vocabulary_size(), len(classes)


def treebank(path: str) -> Data:
    words, _, tags = tagger.read(path)
    is_test = np.arange(words.shape[0]) % 5 == 0
    word_ids, tag_ids = tagger.lookups(tf.ragged.boolean_mask(words, ~is_test), tags)
    sets = [
        tuple(tf.ragged.boolean_mask(x, rows) for x in (word_ids(words), tag_ids(tags)))
        for rows in (~is_test, is_test)
    ]
    return sets, word_ids.vocabulary_size(), tag_ids.vocabulary_size()


def pad(x: tf.RaggedTensor, y: Any) -> tuple[Any, ...]:
    if isinstance(y, tf.RaggedTensor):
        return x.to_tensor(), y.to_tensor(), tf.ones_like(y, "float32").to_tensor()
    return x.to_tensor(), y


def batches(x: Any, y: Any, padded: bool, seed: int) -> tf.data.Dataset:
    """Shuffled once and cached, so that a model and its twin train on the same batches."""
    order = np.random.default_rng(seed).permutation(x.shape[0])
    dataset = tf.data.Dataset.range(0, len(order), BATCH).map(
        lambda i: tuple(tf.gather(z, tf.constant(order)[i : i + BATCH]) for z in (x, y))
    )
    dataset = (dataset.map(pad) if padded else dataset).cache()
    list(dataset)
    return dataset


def measure(name: str, data: Data, seed: int) -> list[list[float]]:
    """For ours and for the twin: the first epoch, the later ones, and the test accuracy."""
    (train, test), *sizes = data
    keras.utils.set_random_seed(seed)
    ours, twin = (getattr(module, name)(*sizes) for module in (architectures, padded_twins))
    if name == "lstm_tagger":
        ours.compile("adam", tfops.PerStepLoss(LOSS), metrics=[tfops.PerStepMetric("accuracy")])
        twin.compile("adam", LOSS, weighted_metrics=["accuracy"])
    else:
        ours.compile("adam", LOSS, metrics=["accuracy"])
        twin.compile("adam", LOSS, metrics=["accuracy"])
    runs = [(model, batches(*train, model is twin, seed), []) for model in (ours, twin)]
    for _ in range(EPOCHS * (2 if name == "lstm_tagger" else 1)):
        for model, dataset, times in runs:
            times.append(seconds(model.fit, dataset, shuffle=False, verbose=0))
    scores = [x.evaluate(batches(*test, x is twin, seed), verbose=0)[1] for x in (ours, twin)]
    return [[t[0], np.median(t[1:]), score] for (*_, t), score in zip(runs, scores, strict=True)]


def main(train: str, test: str, conllu: str, *names: str) -> None:
    warm = padded_twins.attention_cnn(2, 2)  # Keras's first steps in a process belong to neither
    warm.compile("adam", LOSS)
    warm.fit(np.ones((2, 2), int), np.ones(2), verbose=0)
    header("Model", "First epoch, s", "Twin", "Later epochs, s", "Twin", "Accuracy", "Twin")
    for name in names or [make.__name__ for make in architectures.MODELS]:
        tags = name == "lstm_tagger"
        data = treebank(conllu) if tags else texts([train, test], name == "document_cnn")
        means = np.mean([measure(name, data, seed) for seed in range(SEEDS)], 0)
        row(name, *means.T.ravel())


if __name__ == "__main__":
    main(*sys.argv[1:])
