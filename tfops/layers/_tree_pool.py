"""Pooling over trees, as a layer."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.shapes import Shape, shapes_of
from tfops._keras.step_layer import RowLayer, is_pair
from tfops._keras.tree_layer import TreeLayer
from tfops.raw._tree.pool import POOL_TYPES, check_top_fraction, holds_labels


@register
class TreePool(RowLayer, TreeLayer):
    """Reduce each tree or forest to one vector. `raw.tree_pool` defines the parts.

    Args:
        pool_type: `"max"`, `"sum"`, `"average"`, `"mean"` or `"sqrt"`, as for `SequencePool`;
            `"root"`, the mean of the roots; or `"three_way"`, the maxima of the top, the lower
            left and the lower right, end to end.
        top_fraction: The share of a tree's levels that is its top, for `"three_way"`.
        pad_value: The result for an empty row or part.
        validate: Whether to raise on a malformed tree.

    Shapes:
        Nodes `[rows, nodes, features]` and their links, as `TreeConv` takes them, give
        `[rows, features]`, or `[rows, 3 * features]` for `"three_way"`. `"root"` also takes integer
        labels `[rows, nodes]`, of trees with one root each, and gives `[rows]`.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [3.0]]], ragged_rank=1)
    >>> tfops.layers.TreePool("root")([nodes, tf.ragged.constant([[1, -1, 1]])]).numpy().tolist()
    [[2.0]]
    """

    _arguments = ("pool_type", "top_fraction", "pad_value", "validate")

    def __init__(
        self,
        pool_type: str = "max",
        *,
        top_fraction: float = 0.6,
        pad_value: float = 0.0,
        validate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pool_type = checks.choice("pool_type", pool_type, POOL_TYPES)
        self.top_fraction = check_top_fraction(top_fraction)
        self.pad_value = checks.number("pad_value", pad_value)
        self.validate = validate

    def _check_nodes(self, inputs: Sequence[Any]) -> None:
        if not (self._has_one_label_each(shapes_of(inputs)) and holds_labels(inputs[0], "root")):
            super()._check_nodes(inputs)

    def _has_one_label_each(self, shapes: Sequence[Shape]) -> bool:
        return self.pool_type == "root" and is_pair(shapes) and len(shapes[0]) == 2

    def _compute(self, rows: tf.RaggedTensor, **links: Any) -> tf.Tensor:
        options = {name: getattr(self, name) for name in self._arguments}
        return raw.tree_pool(rows, **links, **options)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        if self._has_one_label_each(input_shape):
            return (input_shape[0][0],)
        features = self._node_features(input_shape)
        return (input_shape[0][0], features * (3 if self.pool_type == "three_way" else 1))
