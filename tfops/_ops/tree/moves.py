"""Moving features from node to node."""

import math

import tensorflow as tf

from tfops._core.indexing import gather, on_host
from tfops._core.op import Op
from tfops._core.precision import widened
from tfops._core.quotients import may_be_quantised
from tfops._core.segments import Segments
from tfops._ops.tree.forest import Forest, most_children
from tfops._ops.tree.links import over_forest


def take(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Rows of `x`. The first index past its end reads zeros, and the next NaN."""
    poison = tf.constant([0, math.nan], x.dtype)
    if may_be_quantised(x):
        count = tf.shape(x)[0]
        flags = on_host(lambda: tf.stack([False, tf.reduce_any(indices > count)]))()
        poison = nan_where(flags, x.dtype)
    return gather(tf.concat([x, tf.tile(poison[:, None], [1, x.shape[1]])], 0), indices)


def nan_where(flags: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """NaN or 0 for each flag. A constant NaN would ruin the ranges of a graph that is quantised."""
    return tf.math.log(1 - 2 * tf.cast(flags, dtype))


def rearranged(x: tf.Tensor, sources: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`take(x, sources)`, where no row is taken twice. `places` says where each row went."""
    op = Op(lambda x, sources, _: take(x, sources), lambda g, x, _, places: take(g, places))
    return op(x, layout=(sources, places))


@over_forest
def from_parent(x: tf.Tensor, _: tf.Tensor, forest: Forest) -> tf.Tensor:
    op = Op(lambda x, sources, _: take(x, sources), _to_parent)
    return op(x, layout=_families(forest))


@on_host
def _families(forest: Forest) -> tuple[tf.Tensor, Segments]:
    parent = forest.parent[:-1]
    count = tf.size(parent)
    children = Segments(parent, forest.order[:-1], count, most_children(forest))
    return tf.where(forest.broken[:-1], count + 1, parent), children


def _to_parent(g: tf.Tensor, x: tf.Tensor, _: tf.Tensor, children: Segments) -> tf.Tensor:
    return tf.cast(children.sums(widened(g), None)[0], x.dtype)
