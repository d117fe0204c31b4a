"""The inner nodes of a forest, and the products that are taken for them alone.

About half the nodes of a syntax tree are leaves, whose sums over children are zero.
"""

from typing import NamedTuple

import tensorflow as tf

from tfops._core.indexing import on_host, places_or_all
from tfops._core.kernel import kernel
from tfops._core.op import Op
from tfops._core.segments import Segments
from tfops._core.sums import outer_total, over_counts
from tfops.raw._tree.forest import Forest, most_children


class Inner(NamedTuple):
    """The inner nodes, numbered from 0."""

    nodes: tf.Tensor  # the slot of each
    # Each node's number among the inner nodes. A leaf has their count, and a node of a broken tree
    # has that count plus 1.
    number: tf.Tensor
    children: Segments  # the nodes, by their parents
    inner_children: Segments  # the inner nodes, by their parents
    p: tf.Tensor  # each node's position among its siblings


@on_host
def inner_nodes(forest: Forest, dtype: tf.DType) -> Inner:
    nodes, above = places_or_all(forest.children[:-1] > 0), forest.parent[:-1]
    count = tf.size(nodes)
    number = count + tf.math.unsorted_segment_sum(
        tf.range(-count, 0), nodes, tf.size(forest.parent)
    )
    parent = tf.gather(number, above)
    gaps = tf.gather(forest.children, above) - 1
    p = over_counts(
        tf.cast(tf.where(gaps > 0, forest.rank[:-1], 1), dtype), tf.where(gaps > 0, gaps, 2)
    )
    order = forest.order[:-1]  # the spare slot has no parent, so it sorts last
    numbers = tf.gather(number, order)
    inner_order = tf.gather(numbers, places_or_all(numbers < count))
    widest = most_children(forest)
    return Inner(
        nodes,
        tf.where(forest.broken, count + 1, number)[:-1],
        Segments(parent, order, count, widest),
        Segments(tf.gather(parent, nodes), inner_order, count, widest),
        p,
    )


def products(filters: tf.Tensor, *sums: tf.Tensor) -> tf.Tensor:
    """The sum of `sums[i] @ filters[i]`."""
    return Op(_products, _products_backward)(filters, *sums)


def _products(filters: tf.Tensor, *sums: tf.Tensor) -> tf.Tensor:
    return _tree_products.map(sums, filters)[0]


def _products_backward(g: tf.Tensor, filters: tf.Tensor, *sums: tf.Tensor) -> list[tf.Tensor]:
    *d_sums, d_filters = _tree_products_gradient.map([g, *sums], filters, joined=len(sums))
    return [d_filters, *d_sums]


@kernel()
def _tree_products(*tensors: tf.Tensor) -> tf.Tensor:
    *sums, filters = tensors
    return tf.add_n([x @ w for x, w in zip(sums, tf.unstack(filters), strict=True)])


@kernel()
def _tree_products_gradient(g: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    *sums, filters = tensors
    d_sums = [tf.matmul(g, w, transpose_b=True) for w in tf.unstack(filters)]
    return [*d_sums, tf.stack([outer_total(x, g) for x in sums])]


def take_or_nan(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Rows of `x`. The first index past its end reads zeros, and the next NaN."""
    count = tf.shape(x)[0]
    flags = on_host(lambda: tf.stack([False, tf.reduce_any(indices > count)]))()
    poison = tf.tile(nan_where(flags, x.dtype)[:, None], [1, x.shape[1]])
    return tf.gather(tf.concat([x, poison], 0), indices)


def nan_where(flags: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """NaN or 0 for each flag. A constant NaN would ruin the ranges of a graph that is quantised."""
    return tf.math.log(1 - 2 * tf.cast(flags, dtype))


def rearranged(x: tf.Tensor, sources: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`take_or_nan(x, sources)`, where no row is taken twice. `places` says where each row went."""
    op = Op(
        lambda x, sources, _: take_or_nan(x, sources),
        lambda g, x, _, places: take_or_nan(g, places),
    )
    return op(x, layout=(sources, places))
