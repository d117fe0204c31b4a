"""Five whole models under `tfops.jit`: a training step's time, and how often XLA compiles.

On a GPU, Keras's buckets are compiled too. `whole.py --count` counts the compilations alone.
"""

import os
import sys
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "--count" in sys.argv:  # XLA reads its flags once
    DUMPS = tempfile.TemporaryDirectory()
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={DUMPS.name}"

import importlib.util
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import models
import numpy as np
import tensorflow as tf
import workloads
from timing import ON_GPU, header, row, seconds

import tfops
from tfops import layers

SEQUENCES = ["Text CNN", "Dilated residual network", "Conformer blocks"]
TREES = ["TBCNN", "Tree-LSTM tagger"]
COUNTED, TIMED, WIDTH = 200, 8, 64


def tree_model(name: str) -> keras.Model:
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = keras.layers.Embedding(models.WORDS, WIDTH)(ids)
    loss, last = (
        keras.losses.SparseCategoricalCrossentropy(True),
        keras.layers.Dense(models.CLASSES),
    )
    if name == "TBCNN":
        x = layers.TreeConv(WIDTH, activation="relu")([layers.TreeCoding()([x, parents]), parents])
        y = last(layers.TreePool()([x, parents]))
    else:
        y, loss = (
            layers.PerStep(last)(layers.TreeLSTM(WIDTH)([x, parents])),
            tfops.PerStepLoss(loss),
        )
    model = keras.Model([ids, parents], y)
    model.compile("adam", loss)
    return model


def build(name: str) -> keras.Model:
    return (
        tree_model(name) if name in TREES else models.build(models.MODELS[name][0], models.Ragged())
    )


def batch(name: str, number: int) -> tuple[Any, Any]:
    """Python's syntax trees, or rows whose lengths are log-normal, each drawn by itself."""
    rng = np.random.default_rng(number)
    if name in TREES:
        trees = workloads.tree_parents("ast_depth2", number)
        lengths = np.array([len(tree) for tree in trees])
    else:
        _, _, rows, mean = models.MODELS[name]
        lengths = np.ceil(mean * rng.lognormal(-0.18, 0.6, rows)).astype(int)

    def ragged(values: np.ndarray) -> tf.RaggedTensor:
        with tf.device("CPU:0"):
            return tf.RaggedTensor.from_row_lengths(values.astype("int32"), lengths)

    ids = ragged(rng.integers(0, models.WORDS, lengths.sum()))
    if name == "Tree-LSTM tagger":
        labels = ragged(rng.integers(0, models.CLASSES, lengths.sum()))
    else:
        labels = rng.integers(0, models.CLASSES, len(lengths))
    return [ids, ragged(np.concatenate(trees))] if name in TREES else ids, labels


def on_buckets(name: str) -> Callable[[Any, Any], Callable[[], Any]]:
    """Keras's best case: as many steps, a tenth more for padding, and no mask."""
    model = models.build(models.MODELS[name][0], models.Bucketed())
    model.jit_compile = ON_GPU

    def prepare(ids: tf.RaggedTensor, labels: Any) -> Callable[[], Any]:
        rows = len(labels)
        dense = np.resize(ids.values, (rows, round(len(ids.values) * models.PADDING / rows)))
        return lambda: model.train_on_batch(dense, labels)

    return prepare


def measure(name: str) -> list[Any]:
    """Each batch runs twice, and the second run is timed, so that nothing is being compiled."""

    def ours(model: keras.Model) -> Any:
        return lambda *data: lambda: model.train_on_batch(*data)

    sides = [ours(tfops.jit(build(name))), ours(build(name))]
    if name in SEQUENCES:
        sides.append(on_buckets(name))
    elif importlib.util.find_spec("torch"):
        sides.append(importlib.import_module("torch_trees").trainer(name, WIDTH, ON_GPU))
    times = np.array(
        [
            [[seconds(run), seconds(run)] for run in (side(*batch(name, i)) for side in sides)]
            for i in range(TIMED)
        ]
    )
    warm, first = times[..., 1].sum(0), times[0, :, 0]
    rival = warm[0] / warm[2] if len(sides) > 2 else ""
    return [1e3 * warm[0] / TIMED, warm[0] / warm[1], rival, first[0], first[0] / first[1]]


def count(name: str) -> int:
    """A batch that has the shapes of an earlier one still runs, so this takes minutes."""
    before, model = set(Path(DUMPS.name).iterdir()), tfops.jit(build(name))
    for number in range(COUNTED):
        model.train_on_batch(*batch(name, number))
    return len(set(Path(DUMPS.name).glob("*tfops_jit*before_optimizations.txt")) - before)


def table() -> None:
    columns = ["Over uncompiled", "Over Keras on buckets, or PyTorch", "First step, s"]
    header("Model", "Step, ms", *columns, "First step over uncompiled")
    for name in SEQUENCES + TREES:
        row(name, *measure(name))
    subprocess.run([sys.executable, __file__, "--count"], check=True)


if __name__ == "__main__":
    if "--count" in sys.argv:
        header("Model", f"Compilations in {COUNTED} batches")
        for model_name in SEQUENCES + TREES:
            row(model_name, count(model_name))
    else:
        table()
