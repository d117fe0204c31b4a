"""300 requests of varied size to a fresh export, each beside its own time once warm."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import workloads
from timing import header, row, seconds

import tfops

REQUESTS, WORDS = 300, 5000


def make_model(trees: bool) -> keras.Model:
    inputs = [
        keras.Input((None,), dtype="int32", ragged=True, name=name)
        for name in ("ids", "parents")[: 1 + trees]
    ]
    x = keras.layers.Embedding(WORDS, 128)(inputs[0])
    if trees:
        parts = [tfops.layers.TreeConv(128, activation="tanh")([x, inputs[1]])]
    else:
        parts = [tfops.layers.SequenceConv(128, n, activation="relu")(x) for n in (3, 4, 5)]
    x = keras.layers.Concatenate()([tfops.layers.SequencePool()(part) for part in parts])
    return keras.Model(inputs if trees else inputs[0], keras.layers.Dense(77)(x))


def request(number: int, trees: bool) -> dict[str, tf.Tensor]:
    """From 1 to 32 rows of the workload `sentences` or `ast_depth2`."""
    rng = np.random.default_rng(number)
    rows = rng.integers(1, 33)
    if trees:
        parents = workloads.tree_parents("ast_depth2", number)[:rows]
        splits = np.cumsum([0, *map(len, parents)])
        links = {"parents_values": np.concatenate(parents), "parents_row_splits": splits}
    else:
        splits, links = workloads.row_splits("sentences", number)[: rows + 1], {}
    ids = {"ids_values": rng.integers(WORDS, size=splits[-1], dtype="int32")}
    return {k: tf.constant(x) for k, x in {**ids, "ids_row_splits": splits, **links}.items()}


def measure(trees: bool) -> list[Any]:
    requests = [request(number, trees) for number in range(REQUESTS)]
    with tempfile.TemporaryDirectory() as directory:
        tfops.export_saved_model(make_model(trees), directory)
        loaded = tf.saved_model.load(directory)
    serve = loaded.signatures["serving_default"]
    cold, *later = 1e3 * np.array([[seconds(serve, **x) for x in requests] for _ in range(4)])
    ratios = (cold / np.median(later, 0))[1:]
    return [cold[0], *np.percentile(cold[1:], [50, 99]), ratios.max(), (ratios > 10).sum()]


if __name__ == "__main__":
    times = ["First, ms", "Median, ms", "99th percentile, ms"]
    header("Model", *times, "Worst over its warm time", "Requests over 10x")
    for name in ("text", "trees"):
        row(name, *measure(name == "trees"))
