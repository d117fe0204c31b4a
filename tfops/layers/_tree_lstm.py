"""The Tree-LSTM."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.shapes import Shape
from tfops._keras.steps import Steps
from tfops._keras.tree_layer import TreeLayer


@register
class TreeLSTM(TreeLayer):
    """Tai et al.'s Tree-LSTM: an LSTM that runs from the leaves up, and gives `h` for every node.

    A node's output depends on its whole subtree, so `TreePool("root")` after it sums up a tree.
    `raw.tree_lstm` has the maths and the weights' shapes.

    Args:
        units: The size of each node's output.
        branching: None gives the child-sum form, for any number of children in any order. Its
            weights are those of `keras.layers.LSTM`, which it equals on a chain. A number gives the
            N-ary form, with weights for each position of a child. More children are then an error.
        return_state: Whether to give `[h, c]`: the output and the cell, both for every node.
        validate: Whether to raise on a malformed tree.
        use_bias, unit_forget_bias, and the initializers, regularizers and constraints: As for
            `keras.layers.LSTM`.

    Shapes:
        Nodes `[rows, nodes, features]` and their links, as `TreeConv` takes them, give
        `[rows, nodes, units]`, or two of those.

    >>> nodes = tf.RaggedTensor.from_row_lengths(tf.ones([4, 8]), [3, 1])
    >>> tfops.layers.TreeLSTM(5)([nodes, tf.ragged.constant([[-1, 0, 0], [-1]])]).shape
    TensorShape([2, None, 5])
    """

    _arguments = ("units", "branching", "return_state", "validate", "use_bias", "unit_forget_bias")

    def __init__(
        self,
        units: int,
        *,
        branching: int | None = None,
        return_state: bool = False,
        validate: bool = True,
        use_bias: bool = True,
        unit_forget_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.units = checks.integer("units", units, 1)
        self.branching = None if branching is None else checks.integer("branching", branching, 1)
        self.return_state = bool(return_state)
        self._has_steps = (True, True) if return_state else (True,)
        self.validate = validate
        self.use_bias = use_bias
        self.unit_forget_bias = unit_forget_bias
        self._keep(
            kernel_initializer=kernel_initializer,
            recurrent_initializer=recurrent_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            recurrent_regularizer=recurrent_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            recurrent_constraint=recurrent_constraint,
            bias_constraint=bias_constraint,
        )

    def build(self, input_shape: Sequence[Shape]) -> None:
        features, units, n = self._node_features(input_shape), self.units, self.branching or 1
        self.kernel = self._weight("kernel", (features, 4 * units))
        shape = (n * units, (n + 3) * units)
        self.recurrent_kernel = self._weight("recurrent_kernel", shape, "recurrent")
        self.bias = None
        if self.use_bias:
            self.bias = self._weight("bias", (4 * units,), initializer=self._first_bias)

    def _first_bias(self, shape: tuple[int, ...], dtype: Any = None) -> tf.Tensor:
        bias = self.bias_initializer(shape, dtype=dtype)
        if not self.unit_forget_bias:
            return bias
        i, f, c, o = tf.split(bias, 4)
        return tf.concat([i, tf.ones_like(f), c, o], 0)

    def _compute(self, rows: tf.RaggedTensor, **links: Any) -> Any:
        return raw.tree_lstm(
            rows,
            kernel=self.kernel,
            recurrent_kernel=self.recurrent_kernel,
            bias=self.bias,
            branching=self.branching,
            validate=self.validate,
            return_state=self.return_state,
            **links,
        )

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        return tf.nest.map_structure(lambda y: steps.restore(y.flat_values), outputs)

    def compute_mask(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        mask = super().compute_mask(inputs, mask)
        return [mask, mask] if self.return_state else mask

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Any:
        shape = (*super().compute_output_shape(input_shape)[:2], self.units)
        return [shape, shape] if self.return_state else shape
