"""Tell which package of Python's standard library a function is from, by its syntax tree alone.

Trains a ragged model, exports it as a SavedModel, and checks the reloaded predictions.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import ast
import sysconfig
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfops
from tfops.layers import SequenceConv, SequencePool, SpectralNorm, TreeConv

PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "multiprocessing", "urllib", "xml"]


def read_functions() -> tuple[list[tfops.trees.Tree], np.ndarray]:
    """Every function of 20 nodes or more, and the number of its package."""
    trees, classes = [], []
    for number, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                if is_function and len(tree := tfops.trees.from_ast(node)) >= 20:
                    trees.append(tree)
                    classes.append(number)
    return trees, np.array(classes)


def build_model(vocabulary: list[str]) -> keras.Model:
    labels = keras.Input((None,), dtype="string", ragged=True, name="labels")
    parents = keras.Input((None,), dtype="int32", ragged=True, name="parents")
    x = keras.layers.StringLookup(vocabulary=vocabulary)(labels)
    x = keras.layers.Embedding(len(vocabulary) + 1, 32)(x)
    x = SequenceConv(64, 5, activation="relu")(x)  # neighbours in the source
    x = TreeConv(96, max_depth=3, activation="relu")([x, parents])  # neighbours in the tree
    x = SequencePool("max")(x)
    x = SpectralNorm(keras.layers.Dense(96, activation="relu"))(x)
    return keras.Model([labels, parents], keras.layers.Dense(len(PACKAGES))(x))


def main() -> None:
    keras.utils.set_random_seed(0)
    trees, classes = read_functions()
    test, train = np.split(np.random.permutation(len(trees)), [len(trees) // 5])
    x_train, x_test = (tfops.trees.batch(trees[i] for i in part) for part in (train, test))
    print(f"{len(train)} functions to train on and {len(test)} held out, from {PACKAGES}")

    model = build_model(sorted({label for i in train for label in trees[i].labels}))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(5e-3), loss, metrics=["accuracy"])
    model.fit(x_train, classes[train], batch_size=32, epochs=20)

    predictions = model(list(x_test)).numpy()
    majority = np.bincount(classes[train]).argmax()
    print(f"Held-out accuracy: {np.mean(predictions.argmax(1) == classes[test]):.2f}")
    print(f"Majority class:    {np.mean(majority == classes[test]):.2f} ({PACKAGES[majority]})")

    with tempfile.TemporaryDirectory() as directory:
        tfops.export_saved_model(model, directory)
        loaded = tf.saved_model.load(directory)
    labels, parents = x_test
    served = loaded.signatures["serving_default"](
        labels_values=labels.values,
        labels_row_splits=labels.row_splits,
        parents_values=parents.values,
        parents_row_splits=parents.row_splits,
    )
    np.testing.assert_allclose(served["output_0"], predictions, rtol=1e-5, atol=1e-5)
    print("The reloaded SavedModel gives the same predictions.")


if __name__ == "__main__":
    main()
