"""Sorting a forest into levels, for a layer that goes up it from the leaves.

A level is all the nodes of one depth, across the batch. Its children are exactly the level below,
so a round of the loop needs only the round before it. A loop over heights would take as many
rounds, but it would have to update a table of every node. TensorFlow's scatter copies such a table
each time on a CPU, and the ops that update it in place don't convert to LiteRT or ONNX.
"""

from typing import NamedTuple

import tensorflow as tf

from tfops._core.indexing import on_host, scatter_sum
from tfops._core.rows import splits_of
from tfops._ops.tree.forest import Forest, ascending
from tfops._ops.tree.jumping import depths_and_branches


class Levels(NamedTuple):
    """The nodes, sorted with the deepest level first, and in each level the inner nodes first."""

    nodes: tf.Tensor  # the slot of each sorted node
    places: tf.Tensor  # where each slot went
    splits: tf.Tensor  # the bounds of each level's inner nodes, and then of its leaves
    parent: tf.Tensor  # each sorted node's parent, as an index into the level above
    rank: tf.Tensor  # its place among its siblings

    @property
    def depth(self) -> tf.Tensor:
        """The number of levels."""
        return tf.size(self.splits) // 2


@on_host
def sort_into_levels(forest: Forest) -> Levels:
    total = tf.size(forest.parent) - 1
    depth, branch = depths_and_branches(forest)
    # A cycle that went unvalidated is taken apart into single nodes.
    rooted = tf.equal(tf.gather(forest.parent, tf.gather(forest.parent, branch)), total)
    depth = tf.where(rooted, depth, 0)
    levels = tf.reduce_max(depth) + 1
    level = levels - 1 - depth[:-1]
    group = 2 * level + tf.cast(tf.equal(forest.children[:-1], 0), tf.int32)
    nodes = ascending(group)
    places = scatter_sum(tf.range(total), nodes, total)
    splits = splits_of(scatter_sum(tf.ones_like(group), group, 2 * levels))
    in_level = tf.pad(places - tf.gather(splits, 2 * level), [[0, 1]])
    parent = tf.gather(in_level, tf.gather(forest.parent, nodes))
    return Levels(nodes, places, splits, parent, tf.gather(forest.rank, nodes))
