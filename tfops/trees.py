"""Turning syntax trees, dependency parses and other object trees into a model's input."""

import ast
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

__all__ = ["Tree", "batch", "from_ast", "from_heads", "from_root", "from_tree_sitter"]

_Node = TypeVar("_Node")


@dataclasses.dataclass(frozen=True)
class Tree:
    """One tree or forest. Siblings are in the order of their nodes.

    Args:
        labels: `[nodes]` strings.
        parents: `[nodes]`: each node's parent as an index from 0, or -1 for a root.

    >>> len(tfops.trees.Tree(["+", "1", "2"], [-1, 0, 0]))
    3
    """

    labels: Sequence[str]
    parents: Sequence[int]

    def __post_init__(self) -> None:
        labels, parents = list(self.labels), _indices("parents", self.parents, -1, len(self.labels))
        for node, label in enumerate(labels):
            if not isinstance(label, str):
                raise TypeError(f"`labels` must be strings. Received: {label!r} at index {node}")
        _check_no_cycle(parents)
        object.__setattr__(self, "labels", labels)
        object.__setattr__(self, "parents", parents)

    def __len__(self) -> int:
        return len(self.labels)


def from_root(
    root: _Node, children: Callable[[_Node], Iterable[_Node]], label: Callable[[_Node], str]
) -> Tree:
    """Number the nodes of any object tree in preorder, without recursion.

    An object that appears in several places becomes a node in each.

    Args:
        root: The root object.
        children: Gives an object's children, in order.
        label: Gives an object's label.

    Returns:
        A `Tree` with `[nodes]` labels and parents.

    >>> nested = ["+", ["1"], ["*", ["2"], ["3"]]]
    >>> tfops.trees.from_root(nested, children=lambda x: x[1:], label=lambda x: x[0])
    Tree(labels=['+', '1', '*', '2', '3'], parents=[-1, 0, 0, 2, 2])
    """
    labels, parents = [label(root)], [-1]
    path: list[tuple[int, _Node, Iterator[_Node]]] = [(0, root, iter(children(root)))]
    ancestors = {id(root)}
    while path:
        index, node, remaining = path[-1]
        for child in remaining:
            if id(child) in ancestors:
                raise ValueError(
                    "`children` must not lead back to an ancestor. "
                    f"Received: a cycle through the node labelled {label(child)!r}"
                )
            ancestors.add(id(child))
            path.append((len(labels), child, iter(children(child))))
            labels.append(label(child))
            parents.append(index)
            break
        else:
            ancestors.remove(id(node))
            path.pop()
    return Tree(labels, parents)


def from_ast(node: ast.AST) -> Tree:
    """A Python syntax tree: `[nodes]`, one for each item of `ast.walk`, labelled by its class.

    >>> import ast
    >>> tfops.trees.from_ast(ast.parse("-x", mode="eval").body)
    Tree(labels=['UnaryOp', 'USub', 'Name', 'Load'], parents=[-1, 0, 0, 2])
    """
    if not isinstance(node, ast.AST):
        raise TypeError(
            f"`node` must be an `ast.AST`, as from `ast.parse`. Received: a {type(node).__name__}"
        )
    return from_root(node, ast.iter_child_nodes, lambda x: type(x).__name__)


def from_tree_sitter(node: Any) -> Tree:
    """A tree-sitter node or tree: `[nodes]`, one for each named node, labelled by its type.

    >>> import tree_sitter, tree_sitter_c
    >>> parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_c.language()))
    >>> tfops.trees.from_tree_sitter(parser.parse(b"int x;").root_node).labels
    ['translation_unit', 'declaration', 'primitive_type', 'identifier']
    """
    node = getattr(node, "root_node", node)
    if not hasattr(node, "named_children"):
        raise TypeError(
            f"`node` must be a tree-sitter node or tree. Received: a {type(node).__name__}"
        )
    return from_root(node, lambda x: x.named_children, lambda x: x.type)


def from_heads(labels: Sequence[str], heads: Sequence[int]) -> Tree:
    """A dependency parse, with the words in their own order.

    Args:
        labels: `[words]` strings.
        heads: `[words]`: the HEAD column of CoNLL-U, which counts from 1 and gives 0 for the root.

    >>> tfops.trees.from_heads(["Dogs", "chase", "cats"], [2, 0, 2]).parents
    [1, -1, 1]
    """
    return Tree(labels, [head - 1 for head in _indices("heads", heads, 0, len(labels))])


def batch(trees: Iterable[Tree]) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """Join trees into ragged `(labels, parents)`: `[rows, (nodes)]` of strings and of int32.

    `keras.layers.StringLookup` turns the labels into ids.

    >>> Tree = tfops.trees.Tree
    >>> labels, parents = tfops.trees.batch([Tree(["a", "b"], [-1, 0]), Tree(["c"], [-1])])
    >>> labels.to_list(), parents.to_list()
    ([[b'a', b'b'], [b'c']], [[-1, 0], [-1]])
    """
    trees = [trees] if isinstance(trees, Tree) else list(trees)
    for row, tree in enumerate(trees):
        if not isinstance(tree, Tree):
            raise TypeError(
                f"`trees` must hold `Tree`s. Received: a {type(tree).__name__} at index {row}"
            )
    splits = tf.constant([0, *itertools.accumulate(map(len, trees))], tf.int64)
    labels = tf.constant([label for tree in trees for label in tree.labels], tf.string)
    parents = tf.constant([parent for tree in trees for parent in tree.parents], tf.int32)
    rows = tf.RaggedTensor.from_row_splits(labels, splits, validate=False)
    return rows, rows.with_values(parents)


def _indices(name: str, values: Iterable[Any], root: int, count: int) -> list[int]:
    """Check for `count` references to nodes, which are numbered from `root + 1`."""
    values = list(values)
    if len(values) != count:
        raise ValueError(
            f"`{name}` must have an entry for each label. "
            f"Received: {len(values)} for {count} labels"
        )
    for node, value in enumerate(values):
        if not isinstance(value, int | numbers.Integral) or not root <= int(value) <= root + count:
            raise ValueError(
                f"`{name}` must hold integers from {root + 1} to {root + count}, or {root} for a "
                f"root. Received: {value!r} at index {node}"
            )
    return list(map(int, values))


def _check_no_cycle(parents: list[int]) -> None:
    reached_from = [-1] * len(parents)
    for start in range(len(parents)):
        node = start
        while node >= 0 and reached_from[node] < 0:
            reached_from[node], node = start, parents[node]
        if node >= 0 and reached_from[node] == start:
            raise ValueError(f"A tree must have no cycle. Received: one through index {node}")
