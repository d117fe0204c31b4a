"""Passing features down a tree, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.tree_layer import TreeLayer


@register
class TreeParent(TreeLayer):
    """Give each node its parent's features, and a root zeros, so that information can flow down.

    Args:
        validate: Whether to raise on a malformed tree.

    Shapes:
        Nodes `[rows, nodes, features]` and their links, as `TreeConv` takes them, give that shape.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [3.0]]], ragged_rank=1)
    >>> tfops.layers.TreeParent()([nodes, tf.ragged.constant([[-1, 0, 1]])]).to_list()
    [[[0.0], [1.0], [2.0]]]
    """

    _arguments = ("validate",)

    def __init__(self, *, validate: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.validate = validate

    def _compute(self, rows: tf.RaggedTensor, **links: Any) -> tf.RaggedTensor:
        return raw.tree_parent(rows, **links, validate=self.validate)
