"""The tree convolution of Mou et al., over a linked forest.

"Convolutional Neural Networks over Tree Structures for Programming Language Processing", 2016,
arXiv:1409.5718.

A window's coefficients are linear in a member's position `p`. So for each level below it, a node
needs only two sums over its descendants: of `x`, and of `p * x`. About half the nodes of a syntax
tree are leaves, whose sums are zero, so they are kept and multiplied for inner nodes alone.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import at_least, on_host
from tfops._core.kernel import kernel
from tfops._core.op import Op
from tfops._core.precision import accumulator, widened
from tfops._core.rows import innermost_splits
from tfops._core.segments import Segments
from tfops._core.sums import outer_total
from tfops._core.tracing import one_call
from tfops._ops.mixing import mix
from tfops._ops.tree.forest import Forest
from tfops._ops.tree.links import from_edges, from_parents

COEFFICIENTS = ("paddle", "paper")
MAX_DEPTH = 64
_PRODUCT = Op(tf.matmul, lambda g, x, w: [tf.matmul(g, w, transpose_b=True), outer_total(x, g)])


def check_options(max_depth: Any, coefficients: Any) -> int:
    checks.choice("coefficients", coefficients, COEFFICIENTS)
    return checks.integer("max_depth", max_depth, 2, MAX_DEPTH)


def convolve(
    nodes: tf.RaggedTensor, links: Any, filter: tf.Tensor, **options: Any
) -> tf.RaggedTensor:
    """`links` is ragged parents or a padded edge set. `options` are those of `_convolve`."""
    tensors = (nodes.flat_values, innermost_splits(nodes), filter)
    if isinstance(links, tf.RaggedTensor):
        return nodes.with_flat_values(
            _by_parents(*tensors, links.values, links.row_splits, **options)
        )
    return nodes.with_flat_values(_by_edges(*tensors, links, **options))


@one_call(1, 1, 0, 1, 1)
def _by_parents(
    x: tf.Tensor,
    splits: tf.Tensor,
    filter: tf.Tensor,
    *parents: tf.Tensor,
    validate: bool,
    **options: Any,
) -> tf.Tensor:
    return _convolve(x, filter, from_parents(x, splits, *parents, validate=validate), **options)


@one_call(1, 1, 0, 2)
def _by_edges(
    x: tf.Tensor,
    splits: tf.Tensor,
    filter: tf.Tensor,
    edges: tf.Tensor,
    *,
    validate: bool,
    **options: Any,
) -> tf.Tensor:
    return _convolve(x, filter, from_edges(x, splits, edges, validate=validate), **options)


class Inner(NamedTuple):
    """The inner nodes, numbered from 0."""

    nodes: tf.Tensor  # the slot of each
    number: tf.Tensor  # for each node; their count for a leaf, and one more in a broken tree
    children: Segments  # the nodes, by their parents
    inner_children: Segments  # the inner nodes, by their parents
    p: tf.Tensor  # each node's position among its siblings


def _convolve(
    x: tf.Tensor, filter: tf.Tensor, forest: Forest, *, depth: int, coefficients: str
) -> tf.Tensor:
    out_shape = filter.shape[2:]
    filter = tf.reshape(filter, [filter.shape[0], 3, out_shape.num_elements()])
    inner, weights = _inner(forest, accumulator(x.dtype)), _weights(depth, coefficients)
    filters = tf.transpose(widened(filter), [1, 0, 2])
    sum_levels = functools.partial(Op(_sum_levels, _spread_levels), widened(x), layout=(inner,))
    to_nodes = functools.partial(Op(_to_nodes, _to_inner), layout=(inner,))
    # Either way, the inner nodes take two products, and all nodes one.
    if depth == 2:
        sums, filters = sum_levels(weights=None), mix(weights.T, filters)
        top = widened(_PRODUCT(x, filter[:, 2]))
    else:
        *sums, below = sum_levels(weights=weights)
        filters, top = filters[:2], _PRODUCT(widened(x) + to_nodes(below), filters[2])
    result = top + to_nodes(Op(_products, _products_backward)(filters, *sums))
    return tf.reshape(tf.cast(result, x.dtype), [tf.shape(x)[0], *out_shape])


def _weights(depth: int, coefficients: str) -> np.ndarray:
    """`[3, 2 * (depth - 1)]`: left, right and top, from each level's sums of `x` and of `p * x`."""
    side = np.arange(1, depth) / (depth if coefficients == "paddle" else depth - 1)
    near, far, top = [0 * side, side], [side, -side * side], [1 - side, 0 * side]
    rows = [near, far, top] if coefficients == "paddle" else [far, near, top]
    return np.transpose(rows, [0, 2, 1]).reshape(3, -1)


@on_host
def _inner(forest: Forest, dtype: tf.DType) -> Inner:
    nodes, above = at_least(forest.children[:-1] > 0), forest.parent[:-1]
    count, spare = tf.size(nodes), tf.size(above)
    number = count + tf.math.unsorted_segment_sum(
        tf.range(-count, 0), nodes, tf.size(forest.parent)
    )
    parent = tf.gather(number, above)
    rank, gaps = (
        tf.cast(x, dtype) for x in (forest.rank[:-1], tf.gather(forest.children, above) - 1)
    )
    p = tf.where(gaps > 0, rank / tf.maximum(gaps, 1), tf.constant(0.5, dtype))
    order = forest.order[:-1]  # the spare slot has no parent, so it sorts last
    numbers = tf.gather(number, order)
    inner_order = tf.gather(numbers, at_least(numbers < count))
    widest = tf.reduce_max(forest.children * tf.cast(tf.range(spare + 1) < spare, tf.int32))
    return Inner(
        nodes,
        tf.where(forest.broken, count + 1, number)[:-1],
        Segments(parent, order, count, widest),
        Segments(tf.gather(parent, nodes), inner_order, count, widest),
        p,
    )


def _sum_levels(x: tf.Tensor, inner: Inner, *, weights: np.ndarray | None) -> list[tf.Tensor]:
    """The two sums of the children, or with `weights`, the left, right and top of all levels."""
    sums = inner.children.sums(x, None, inner.p)
    if weights is None:
        return sums
    while len(sums) < weights.shape[1]:
        sums += inner.inner_children.sums(sums[-2], None)
    return tf.unstack(mix(weights, tf.stack(sums)))


def _spread_levels(*arguments: Any, weights: np.ndarray | None) -> tf.Tensor:
    """Each level's gradient joins the one from the level above, and goes down to the children."""
    *gradients, x, inner = arguments
    zeros = tf.zeros([1, x.shape[1]], x.dtype)  # what a root receives
    joined = tf.concat([part for g in gradients for part in (g, zeros)], 0)
    joined = tf.reshape(joined, [len(gradients), tf.size(inner.nodes) + 1, x.shape[1]])
    levels = tf.unstack(joined if weights is None else mix(weights.T, joined))
    above = on_host(tf.concat)([inner.inner_children.ids, [inner.children.count]], 0)
    for i in reversed(range(len(levels) - 2)):
        levels[i] += tf.gather(levels[i + 2], above)
    plain, scaled = (tf.gather(g, inner.children.ids) for g in levels[:2])
    return plain + inner.p[:, None] * scaled


def _products(filters: tf.Tensor, *sums: tf.Tensor) -> tf.Tensor:
    return _tree_conv.map(sums, filters)[0]


def _products_backward(g: tf.Tensor, filters: tf.Tensor, *sums: tf.Tensor) -> list[tf.Tensor]:
    *d_sums, d_filters = _tree_conv_gradient.map([g, *sums], filters, joined=len(sums), summed=True)
    return [d_filters, *d_sums]


@kernel()
def _tree_conv(*tensors: tf.Tensor) -> tf.Tensor:
    *sums, filters = tensors
    return tf.add_n([x @ w for x, w in zip(sums, tf.unstack(filters), strict=True)])


@kernel()
def _tree_conv_gradient(g: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    *sums, filters = tensors
    d_sums = [tf.matmul(g, w, transpose_b=True) for w in tf.unstack(filters)]
    return [*d_sums, tf.stack([outer_total(x, g) for x in sums])]


def _to_nodes(below: tf.Tensor, inner: Inner) -> tf.Tensor:
    """Leaves get zeros, and a tree that failed validation gets NaN."""
    extra = tf.constant([[0.0], [math.nan]], below.dtype) * tf.ones([below.shape[1]], below.dtype)
    return tf.gather(tf.concat([below, extra], 0), inner.number)


def _to_inner(g: tf.Tensor, _: tf.Tensor, inner: Inner) -> tf.Tensor:
    return tf.gather(g, inner.nodes)
