"""Convolution over trees, as a layer."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.filter_layer import FilterLayer
from tfops._keras.shapes import Shape
from tfops._keras.tree_layer import TreeLayer, as_matrix
from tfops.raw._tree.conv import check_options


@register
class TreeConv(TreeLayer, FilterLayer):
    """Mou et al.'s tree-based convolution: each node mixes its features with its descendants'.

    Call it on `[nodes, parents]`, as `raw.ragged_tree_conv` takes them, or on `[nodes, edge_set]`,
    as `raw.tree_conv` does. Under a mask, node ids count the real nodes only, so they are the same
    with padding before or after. A mask that drops anything but padding is an error.

    Args:
        units: The number of output features.
        num_filters: If given, PaddlePaddle's extra output axis.
        max_depth: The number of levels in a window, 2 or more.
        coefficients: `"paddle"` or `"paper"`.
        validate: Whether to raise on a malformed tree.
        activation, use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Ragged or padded nodes `[rows, nodes, features]`, with parents `[rows, nodes]` or edges
        `[rows, edges, 2]`, give `[rows, nodes, units]` or `[rows, nodes, units, num_filters]`.
        Padded nodes give a mask too: with an edge set, that of each tree's `edges + 1` nodes.

    >>> nodes = tf.RaggedTensor.from_row_lengths(tf.ones([4, 8]), [3, 1])
    >>> parents = tf.ragged.constant([[-1, 0, 0], [-1]])
    >>> tfops.layers.TreeConv(16, activation="tanh")([nodes, parents]).shape
    TensorShape([2, None, 16])
    """

    _arguments = ("units", "num_filters", "max_depth", "coefficients", "validate", "use_bias")

    def __init__(
        self,
        units: int,
        num_filters: int | None = None,
        *,
        max_depth: int = 2,
        coefficients: str = "paddle",
        validate: bool = True,
        activation: Any = None,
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
        self.units = checks.integer("units", units, 1)
        if num_filters is not None:
            num_filters = checks.integer("num_filters", num_filters, 1)
        self.num_filters = num_filters
        self._outputs = (self.units,) if num_filters is None else (self.units, num_filters)
        self.max_depth = check_options(max_depth, coefficients)
        self.coefficients = coefficients
        self.validate = validate

    def build(self, input_shape: Sequence[Shape]) -> None:
        shape = (self._node_features(input_shape), 3, *self._outputs)
        self._add_kernel_and_bias(shape, as_matrix(self.kernel_initializer))

    def _compute(self, rows: tf.RaggedTensor, **links: Any) -> tf.RaggedTensor:
        outputs = raw.ragged_tree_conv(
            rows,
            filter=checks.weights("kernel", self.kernel, rows.dtype),
            max_depth=self.max_depth,
            coefficients=self.coefficients,
            validate=self.validate,
            **links,
        )
        return self._activate(outputs)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        self._node_features(input_shape)
        return (*input_shape[0][:2], *self._activated(self._outputs).shape[1:])
