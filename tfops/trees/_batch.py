"""Joining trees into ragged tensors."""

import itertools
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfops.trees._features import as_array, exact, feature
from tfops.trees._tree import Tree

_SURROGATE = re.compile("[\ud800-\udfff]")


def batch(trees: Iterable[Tree], features: Sequence[str] = ()) -> tuple[tf.RaggedTensor, ...]:
    """Join trees into ragged `(labels, parents)`: `[rows, (nodes)]` of strings and of int32.

    `keras.layers.StringLookup` turns the labels into ids. Each name in `features` adds a tensor
    `[rows, (nodes), ...]`. Arrays keep their dtype, and lists are read as by `tf.constant`, or
    as uint64 if they need it.

    >>> Tree = tfops.trees.Tree
    >>> labels, parents = tfops.trees.batch([Tree(["a", "b"], [-1, 0]), Tree(["c"], [-1])])
    >>> labels.to_list(), parents.to_list()
    ([[b'a', b'b'], [b'c']], [[-1, 0], [-1]])
    >>> tfops.trees.batch([Tree(["a"], [-1], {"line": [7]})], ["line"])[2].to_list()
    [[7]]
    """
    if isinstance(features, str):
        raise TypeError(f"`features` must be a list of names. Received: features={features!r}")
    trees = list([trees] if isinstance(trees, Tree) else trees)
    for row, tree in enumerate(trees):
        if not isinstance(tree, Tree):
            raise TypeError(
                f"`trees` must hold `Tree`s. Received: a {type(tree).__name__} at index {row}"
            )
    splits = tf.constant([0, *itertools.accumulate(map(len, trees))], tf.int64)
    for row, tree in enumerate(trees):
        _check_text("A label", tree.labels, row)
    labels = tf.constant([label for tree in trees for label in tree.labels], tf.string)
    parents = tf.constant([parent for tree in trees for parent in tree.parents], tf.int32)
    rows = tf.RaggedTensor.from_row_splits(labels, splits, validate=False)
    return rows, *map(rows.with_values, [parents, *(_joined(trees, name) for name in features)])


def _check_text(what: str, values: Iterable[Any], row: int) -> None:
    for value in values:
        if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
            raise ValueError(
                f"{what} must be valid Unicode. A lone surrogate stands for a byte that couldn't "
                'be decoded: read the text in its own encoding, or with `errors="replace"`. '
                f"Received: {reprlib.repr(value)} in tree {row}"
            )


def _joined(trees: list[Tree], name: str) -> tf.Tensor:
    parts = {}
    for row, tree in enumerate(trees):
        if name not in (given := tree.features or {}):
            raise ValueError(
                f"`features` must name what every tree has. Received: {name!r}, and tree {row} has "
                f"{list(given)}"
            )
        try:  # check it again, since the caller may have changed the list
            parts[row] = feature(name, given[name], len(tree))
        except ValueError as error:
            raise ValueError(f"{error}, in tree {row}") from None
    parts = {row: x for row, x in parts.items() if len(x)} or parts  # an empty list has no type
    arrays = {row: as_array(x) for row, x in parts.items()}
    for row, x in arrays.items():
        _check_text(f"The feature {name!r}", x.flat if x.dtype == object else (), row)
    kinds = {(x.shape[1:], x.dtype == object): row for row, x in arrays.items()}
    if len(kinds) > 1:
        found = (f"{'strings' if k[1] else 'numbers'} {k[0]} in tree {i}" for k, i in kinds.items())
        raise ValueError(
            f"The feature {name!r} must have one shape and type in all trees. "
            f"Received: {' and '.join(found)}"
        )
    values = list(parts.values()) or [[]]
    joined = exact(name, np.concatenate(list(arrays.values()) or [np.zeros(0)]), values)
    if joined.dtype == np.uint64 or any(isinstance(x, np.ndarray) for x in values):
        return tf.constant(joined)
    return tf.constant(list(itertools.chain(*values)))
