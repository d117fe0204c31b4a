"""Passing features down a tree."""

from typing import Any

import tensorflow as tf

from tfops._core.tracing import no_autograph
from tfops._ops.tree.links import check_trees
from tfops._ops.tree.moves import from_parent


@no_autograph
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
