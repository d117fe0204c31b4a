"""Passing features down a tree."""

from typing import Any

import tensorflow as tf

from tfops._core.indexing import on_host, widened
from tfops._core.op import Op
from tfops._core.room import ragged_op
from tfops._core.segments import Segments
from tfops.raw._tree.forest import Forest, most_children
from tfops.raw._tree.inner import take_or_nan
from tfops.raw._tree.links import check_trees, over_forest


@ragged_op
def tree_parent(
    nodes: tf.RaggedTensor, parents: Any, *, validate: bool = True, edge_set: Any = None
) -> tf.RaggedTensor:
    """Give each node its parent's features, and a root zeros.

    Args:
        nodes, parents, validate, edge_set: As for `ragged_tree_conv`.

    Returns:
        `[rows, (nodes), features]`.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [3.0]]], ragged_rank=1)
    >>> tfops.raw.tree_parent(nodes, tf.ragged.constant([[-1, 0, 1]])).to_list()
    [[[0.0], [1.0], [2.0]]]
    """
    links = check_trees(nodes, parents, edge_set)
    return nodes.with_values(from_parent(nodes, links, validate=bool(validate)))


@over_forest
def from_parent(x: tf.Tensor, _: tf.Tensor, forest: Forest) -> tf.Tensor:
    op = Op(lambda x, sources, _: take_or_nan(x, sources), _to_parent)
    return op(x, layout=_families(forest))


@on_host
def _families(forest: Forest) -> tuple[tf.Tensor, Segments]:
    parent = forest.parent[:-1]
    count = tf.size(parent)
    children = Segments(parent, forest.order[:-1], count, most_children(forest))
    return tf.where(forest.broken[:-1], count + 1, parent), children


def _to_parent(g: tf.Tensor, x: tf.Tensor, _: tf.Tensor, children: Segments) -> tf.Tensor:
    return tf.cast(children.sums(widened(g), None)[0], x.dtype)
