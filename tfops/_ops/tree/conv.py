"""The tree convolution of Mou et al., over a linked forest.

"Convolutional Neural Networks over Tree Structures for Programming Language Processing", 2016,
arXiv:1409.5718.

A window's coefficients are linear in a member's position `p`. So for each level below it, a node
needs only two sums over its descendants: of `x`, and of `p * x`. They are kept and multiplied for
inner nodes alone.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, sizes
from tfops._core.op import Op
from tfops._core.precision import accumulator, widened
from tfops._core.sums import outer_total
from tfops._ops.tree.forest import Forest
from tfops._ops.tree.inner import Inner, inner_nodes, products
from tfops._ops.tree.links import over_forest
from tfops._ops.tree.moves import take

COEFFICIENTS = ("paddle", "paper")
MAX_DEPTH = 64
_PRODUCT = Op(tf.matmul, lambda g, x, w: [tf.matmul(g, w, transpose_b=True), outer_total(x, g)])


def check_options(max_depth: Any, coefficients: Any) -> int:
    checks.choice("coefficients", coefficients, COEFFICIENTS)
    return checks.integer("max_depth", max_depth, 2, MAX_DEPTH)


@over_forest
def convolve(
    x: tf.Tensor, _: tf.Tensor, forest: Forest, filter: tf.Tensor, *, depth: int, coefficients: str
) -> tf.Tensor:
    out_shape = filter.shape[2:]
    filter = tf.reshape(filter, [filter.shape[0], 3, out_shape.num_elements()])
    inner, weights = inner_nodes(forest, accumulator(x.dtype)), _weights(depth, coefficients)
    filters = tf.transpose(widened(filter), [1, 0, 2])
    sum_levels = functools.partial(Op(_sum_levels, _spread_levels), widened(x), layout=(inner,))
    to_nodes = functools.partial(Op(_to_nodes, _to_inner), layout=(inner,))
    # Either way, the inner nodes take two products, and all nodes one.
    if depth == 2:
        sums, filters = sum_levels(weights=None), _mix(weights.T, filters)
        top = widened(_PRODUCT(x, filter[:, 2]))
    else:
        *sums, below = sum_levels(weights=weights)
        filters, top = filters[:2], _PRODUCT(widened(x) + to_nodes(below), filters[2])
    result = top + to_nodes(products(filters, *sums))
    return tf.reshape(tf.cast(result, x.dtype), [tf.shape(x)[0], *out_shape])


def _weights(depth: int, coefficients: str) -> np.ndarray:
    """`[3, 2 * (depth - 1)]`: left, right and top, from each level's sums of `x` and of `p * x`."""
    side = np.arange(1, depth) / (depth if coefficients == "paddle" else depth - 1)
    near, far, top = [0 * side, side], [side, -side * side], [1 - side, 0 * side]
    rows = [near, far, top] if coefficients == "paddle" else [far, near, top]
    return np.transpose(rows, [0, 2, 1]).reshape(3, -1)


def _mix(weights: np.ndarray, x: tf.Tensor) -> tf.Tensor:
    """Multiply the first of the three axes of `x` by the small matrix `weights`."""
    count, *others = sizes(x)
    mixed = tf.cast(weights, x.dtype) @ tf.reshape(x, [count, -1])
    return tf.reshape(mixed, [len(weights), *others])


def _sum_levels(x: tf.Tensor, inner: Inner, *, weights: np.ndarray | None) -> list[tf.Tensor]:
    """The two sums of the children, or with `weights`, the left, right and top of all levels."""
    sums = inner.children.sums(x, None, inner.p)
    if weights is None:
        return sums
    while len(sums) < weights.shape[1]:
        sums += inner.inner_children.sums(sums[-2], None)
    return tf.unstack(_mix(weights, tf.stack(sums)))


def _spread_levels(*arguments: Any, weights: np.ndarray | None) -> tf.Tensor:
    """Each level's gradient joins the one from the level above, and goes down to the children."""
    *gradients, x, inner = arguments
    zeros = tf.zeros([1, x.shape[1]], x.dtype)  # what a root receives
    joined = tf.concat([part for g in gradients for part in (g, zeros)], 0)
    joined = tf.reshape(joined, [len(gradients), tf.size(inner.nodes) + 1, x.shape[1]])
    levels = tf.unstack(joined if weights is None else _mix(weights.T, joined))
    above = on_host(tf.concat)([inner.inner_children.ids, [inner.children.count]], 0)
    for i in reversed(range(len(levels) - 2)):
        levels[i] += tf.gather(levels[i + 2], above)
    plain, scaled = (tf.gather(g, inner.children.ids) for g in levels[:2])
    return plain + inner.p[:, None] * scaled


def _to_nodes(below: tf.Tensor, inner: Inner) -> tf.Tensor:
    """Leaves get zeros, and a tree that failed validation gets NaN."""
    return take(below, inner.number)


def _to_inner(g: tf.Tensor, _: tf.Tensor, inner: Inner) -> tf.Tensor:
    return tf.gather(g, inner.nodes)
