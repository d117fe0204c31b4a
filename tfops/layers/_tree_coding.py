"""The coding layer of a tree-based CNN."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.filter_layer import FilterLayer
from tfops._keras.shapes import Shape
from tfops._keras.tree_layer import TreeLayer, as_matrix


@register
class TreeCoding(TreeLayer, FilterLayer):
    """Mou et al.'s coding layer: each node is mixed with a code that is made from its children.

    `raw.tree_coding` has the maths. The weights are `kernel` (`[features, 2, features]`: left and
    right), `bias`, and `combination` (likewise: own and coded, each half the identity at first).

    Args:
        activation: Applied to the code.
        validate: Whether to raise on a malformed tree.
        use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Nodes `[rows, nodes, features]` and their links, as `TreeConv` takes them, give that shape.

    >>> nodes = tf.RaggedTensor.from_row_lengths(tf.ones([4, 8]), [3, 1])
    >>> tfops.layers.TreeCoding()([nodes, tf.ragged.constant([[-1, 0, 0], [-1]])]).shape
    TensorShape([2, None, 8])
    """

    _arguments = ("validate", "use_bias")

    def __init__(
        self,
        activation: Any = "tanh",
        *,
        validate: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            activity_regularizer=activity_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.validate = validate

    def build(self, input_shape: Sequence[Shape]) -> None:
        features = self._node_features(input_shape)
        shape, self._outputs = (features, 2, features), (features,)
        self._add_kernel_and_bias(shape, as_matrix(self.kernel_initializer))
        self.combination = self.add_weight(name="combination", shape=shape, initializer=_halves)

    def _compute(self, rows: tf.RaggedTensor, **links: Any) -> tf.RaggedTensor:
        return raw.tree_coding(
            rows,
            filter=self.kernel,
            bias=self.bias,
            combination=self.combination,
            activation=self.activation,
            validate=self.validate,
            **links,
        )


def _halves(shape: tuple[int, ...], dtype: Any = None) -> tf.Tensor:
    return tf.stack([tf.eye(shape[0], dtype=dtype) / 2] * 2, 1)
