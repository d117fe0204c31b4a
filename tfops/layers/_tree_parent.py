"""Passing features down a tree, as a layer."""

from collections.abc import Sequence
from typing import Any

from tfops import raw
from tfops._keras.base import for_layer, register
from tfops._keras.shapes import Shape
from tfops._keras.tree_layer import TreeLayer


@register
class TreeParent(TreeLayer):
    """Give each node its parent's features, and a root zeros, so that information can flow down.

    Shapes:
        Nodes `[rows, nodes, features]` and their links, as `TreeConv` takes them, give that shape.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [3.0]]], ragged_rank=1)
    >>> tfops.layers.TreeParent()([nodes, tf.ragged.constant([[-1, 0, 1]])]).to_list()
    [[[0.0], [1.0], [2.0]]]
    """

    def call(self, inputs: Sequence[Any], mask: Any = None, training: bool | None = None) -> Any:
        steps, links = self._trees(inputs, mask)
        with for_layer(training):
            outputs = raw.tree_parent(steps.rows, **links)
        self._penalise(outputs)
        return steps.restore(outputs.values)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        self._node_features(input_shape)
        return tuple(input_shape[0])
