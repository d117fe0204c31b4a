"""Spot a Python function in which a statement was indented too far, from its syntax tree alone.

Trains a tree CNN on the standard library, exports it as a SavedModel, and checks the reloaded copy.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import ast
import random
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfops
from tfops.layers import TreeConv, TreePool
from tfops.trees import Tree

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}


def last_block(statement: Any) -> list[ast.stmt]:
    """The block that ends it. An `elif` is parsed as an `If` in the block of an `else`."""
    block = getattr(statement, "orelse", None) or statement.body
    return last_block(block[0]) if block[0].col_offset == statement.col_offset else block


def pairs(path: Path) -> Iterator[tuple[Tree, Tree]]:
    """Each function as written, and with one statement pulled into the block before it."""
    for function in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(function, ast.FunctionDef) and function.end_lineno - function.lineno < 40:
            places = [
                (node.body, i)
                for node in ast.walk(function)
                if isinstance(node, ast.stmt) and hasattr(node, "body")
                for i, statement in enumerate(node.body[:-1])
                if isinstance(statement, ast.If | ast.For | ast.While | ast.With)
            ]
            if places:
                written, (block, i) = tfops.trees.from_ast(function), random.choice(places)
                inner = last_block(block[i])
                inner.append(block.pop(i + 1))
                yield written, tfops.trees.from_ast(function)
                block.insert(i + 1, inner.pop())


def read_library() -> tuple[list[Tree], list[Tree]]:
    """Trees to train on, and those of every fifth file, to test on. No function counts twice."""
    root, (train, test), seen = Path(sysconfig.get_path("stdlib")), ([], []), set()
    paths = sorted(x for x in root.rglob("*.py") if LEFT_OUT.isdisjoint(x.relative_to(root).parts))
    for number, path in enumerate(paths):
        for pair in pairs(path):
            if (key := (*pair[0].labels, *pair[0].parents)) not in seen:
                seen.add(key)
                (train if number % 5 else test).append(pair)
    random.shuffle(train)
    return [tree for pair in train for tree in pair], [tree for pair in test for tree in pair]


def build_model(vocabulary: list[str]) -> keras.Model:
    labels = keras.Input((None,), dtype="string", ragged=True, name="labels")
    parents = keras.Input((None,), dtype="int32", ragged=True, name="parents")
    x = keras.layers.StringLookup(vocabulary=vocabulary)(labels)
    x = keras.layers.Embedding(len(vocabulary) + 1, 32)(x)
    x = TreeConv(64, activation="relu")([x, parents])  # each node with its children
    x = keras.layers.Dense(64, "relu")(TreePool("max")([x, parents]))
    return keras.Model([labels, parents], keras.layers.Dense(2, "softmax")(x))


def main() -> None:
    keras.utils.set_random_seed(0)
    print("Reading the standard library...")
    train, test = read_library()
    x_train, x_test = tfops.trees.batch(train), tfops.trees.batch(test)
    y_train, y_test = np.arange(len(train)) % 2, np.arange(len(test)) % 2
    print(f"{len(train)} trees to train on, and {len(test)} from other files")

    model = build_model(sorted({label for tree in train for label in tree.labels}))
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    model.fit(x_train, y_train, batch_size=64, epochs=3, shuffle=False, verbose=2)  # pairs together

    predictions = model(list(x_test)).numpy()
    # A model that sees only the labels, even in order, must give twins with equal ones one answer.
    told_apart = np.mean([a.labels != b.labels for a, b in zip(test[::2], test[1::2], strict=True)])
    print(f"Held-out accuracy: {np.mean(predictions.argmax(1) == y_test):.2f}")
    print(f"Baseline:          {(1 + told_apart) / 2:.2f}, the best possible without the tree")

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
