"""Facts about whole paths and subtrees, in a number of rounds logarithmic in the depth.

In each round every node's pointer jumps to where its target points, so it reaches twice as far up.
The rounds are bounded by the number of nodes too, since a cycle may have gone unvalidated.
"""

from collections.abc import Callable

import tensorflow as tf

from tfops._core.indexing import on_host, scatter_sum
from tfops._ops.tree.forest import Forest


@on_host
def leaf_counts(forest: Forest) -> tf.Tensor:
    """After `k` rounds a node has counted the leaves less than `2**k` levels below it."""
    size = tf.size(forest.parent)
    real = tf.cast(tf.range(size) < size - 1, tf.int32)

    def gather_up(counts: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
        return counts + real * scatter_sum(counts, up, size)

    leaves = real * tf.cast(tf.equal(forest.children, 0), tf.int32)
    return _jump(leaves, forest.parent, gather_up)[0]


@on_host
def depths_and_branches(forest: Forest) -> tuple[tf.Tensor, tf.Tensor]:
    """Each node's depth, and its branch: the child of a root that is the node or its ancestor.

    A root is its own branch.
    """
    slots, spare = tf.range(tf.size(forest.parent)), tf.size(forest.parent) - 1
    deep = tf.gather(forest.parent, forest.parent) < spare  # whether the node has a grandparent
    up = tf.where(deep, forest.parent, slots)
    below, branch = _jump(tf.cast(deep, tf.int32), up, lambda far, up: far + tf.gather(far, up))
    return below + tf.cast(forest.parent < spare, tf.int32), branch


def _jump(
    values: tf.Tensor, up: tf.Tensor, update: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Update `values` and jump, until every pointer is at a node that points to itself."""

    def unfinished(reach: tf.Tensor, _: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
        return (reach < tf.size(up)) & tf.reduce_any(tf.not_equal(tf.gather(up, up), up))

    def step(reach: tf.Tensor, values: tf.Tensor, up: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return 2 * reach, tf.ensure_shape(update(values, up), values.shape), tf.gather(up, up)

    any_length = tf.TensorShape([None])
    invariants = (tf.TensorShape([]), any_length, any_length)
    return tf.while_loop(unfinished, step, (tf.constant(1), values, up), invariants)[1:]
