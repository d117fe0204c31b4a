"""The tree convolution of Mou et al., over a linked forest.

"Convolutional Neural Networks over Tree Structures for Programming Language Processing", 2016,
arXiv:1409.5718.
"""

import math
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.kernel import kernel
from tfops._core.op import Op
from tfops._core.precision import accumulator
from tfops._ops.tree.forest import Forest

COEFFICIENTS = ("paddle", "paper")
MAX_DEPTH = 64


def check_options(max_depth: Any, coefficients: Any) -> int:
    checks.choice("coefficients", coefficients, COEFFICIENTS)
    return checks.integer("max_depth", max_depth, 2, MAX_DEPTH)


def convolve(
    nodes: tf.RaggedTensor, forest: Forest, filter: tf.Tensor, depth: int, coefficients: str
) -> tf.RaggedTensor:
    total = tf.shape(nodes.flat_values)[0]
    result = Op(_tree_conv, _tree_conv_gradient).on_slots(
        nodes.flat_values,
        tf.reshape(filter, [filter.shape[0], filter.shape[1:].num_elements()]),
        size=tf.size(forest.parent),
        keep=total,
        layout=(forest,),
        depth=depth,
        coefficients=coefficients,
    )
    return nodes.with_flat_values(tf.reshape(result, [total, *filter.shape[2:]]))


def _levels(forest: Forest, depth: int, coefficients: str, dtype: tf.DType) -> list[Any]:
    """Each node's (left, right, top) as a member of the windows 1, 2, ... levels above it."""
    rank, gaps = tf.cast(forest.rank, dtype), tf.cast(forest.siblings - 1, dtype)
    p = tf.where(gaps > 0, rank / tf.maximum(gaps, 1), tf.constant(0.5, dtype))[:, None]
    levels = []
    for d in range(1, depth):
        side = d / depth if coefficients == "paddle" else d / (depth - 1)
        near, far = side * p, side * (1 - side * p)
        levels.append((near, far, 1 - side) if coefficients == "paddle" else (far, near, 1 - side))
    return levels


def _own_weight(forest: Forest, dtype: tf.DType) -> tf.Tensor:
    """A node's `top` in its own window: 1, or NaN to mark a tree that failed validation."""
    return tf.where(forest.broken, tf.constant(math.nan, dtype), tf.constant(1, dtype))[:, None]


@kernel
def _tree_conv(
    x: tf.Tensor, filter: tf.Tensor, forest: Forest, *, depth: int, coefficients: str
) -> tf.Tensor:
    """Multiply first, then carry the weighted products up one level at a time, deepest first."""
    dtype = accumulator(x.dtype)
    products = tf.split(tf.cast(x @ filter, dtype), 3, axis=1)
    carried = 0.0
    for weights in reversed(_levels(forest, depth, coefficients, dtype)):
        carried = sum((w * z for w, z in zip(weights, products, strict=True)), carried)
        carried = tf.math.unsorted_segment_sum(carried, forest.parent, tf.shape(x)[0])
    return tf.cast(carried + _own_weight(forest, dtype) * products[2], x.dtype)


@kernel
def _tree_conv_gradient(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, forest: Forest, *, depth: int, coefficients: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each node gathers its ancestors' gradients. Above a root is the spare slot, of zeros."""
    above = tf.cast(g, accumulator(g.dtype))
    sums = [0.0, 0.0, _own_weight(forest, above.dtype) * above]
    for weights in _levels(forest, depth, coefficients, above.dtype):
        above = tf.gather(above, forest.parent)
        sums = [total + w * above for total, w in zip(sums, weights, strict=True)]
    received = tf.cast(tf.concat(sums, 1), g.dtype)
    return tf.matmul(received, filter, transpose_b=True), tf.matmul(x, received, transpose_a=True)
