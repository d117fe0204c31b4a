"""Linking a list of edges into a forest, and finding what keeps it from being one."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core.indexing import ascending, on_host, scatter_sum, sum_or_drop, take
from tfops._core.rows import Slots, any_in_row, lengths_of, splits_by, splits_of


class Forest(NamedTuple):
    """One entry for each of the flat nodes, and for one spare slot after them."""

    parent: tf.Tensor  # the parent's slot; for a root, the last slot, which is spare
    rank: tf.Tensor  # the place among its siblings
    children: tf.Tensor  # the number of its children
    order: tf.Tensor  # the slots, sorted by parent
    broken: tf.Tensor  # whether validation rejected its tree


class Fault(NamedTuple):
    """The first place where one rule is broken. `tree` is -1 if there is none."""

    tree: tf.Tensor
    slot: tf.Tensor
    node: tf.Tensor  # its number in the tree
    nodes: tf.Tensor  # the number of nodes in that tree


class Faults(NamedTuple):
    out_of_range: Fault
    two_parents: Fault
    cycle: Fault


def link(
    parent: tf.Tensor, child: tf.Tensor | None, slots: Slots, rejected: tf.Tensor, *, validate: bool
) -> tuple[Forest, Any]:
    """Link a list of edges, in the order of siblings, with ids from 0 in each row and -1 for none.

    Edges out of range are dropped, so no link leaves its row. `rejected` counts, for each slot, the
    faults already known in its tree. Without `child`, the i-th edge leads to slot i. With
    `validate`, the second result is the `Faults`.
    """
    size, spare = slots.size, slots.size - 1
    in_range, linked = (parent >= -1) & (parent < slots.length), parent >= 0
    if child is not None:
        in_range, linked = in_range & (child >= -1) & (child < slots.length), linked & (child >= 0)
    above = tf.where(in_range & linked, slots.begin + parent, spare)
    order = ascending(above)
    families = splits_by(above, order, size)
    # An edge's rank is its place in the order, less the place where its family starts.
    rank = scatter_sum(tf.range(size), order, size) - tf.gather(families, above)
    shared = tf.zeros([size], tf.bool)
    if child is not None:
        lower = tf.where(in_range & linked, slots.begin + child, size)
        entries = sum_or_drop(tf.stack([tf.ones_like(above), above, rank], 1), lower, size)
        parent_count, above, rank = tf.unstack(entries, 3, axis=1)
        above = tf.where(tf.equal(parent_count, 1), above, spare)
        families = splits_by(above, order := ascending(above), size)
        shared = parent_count > 1
    forest = Forest(above, rank, lengths_of(families), order, tf.zeros([size], tf.bool))
    if not validate:
        return forest, ()

    def first(wrong: tf.Tensor) -> Fault:
        slot = tf.reduce_min(tf.where(wrong, tf.range(size), spare))
        tree = tf.where(slot < spare, tf.gather(slots.row, slot), -1)
        return Fault(tree, slot, tf.gather(slots.step, slot), tf.gather(slots.length, slot))

    rootless = _rootless(above, tf.reduce_max(slots.length))
    faults = Faults(first(~in_range), first(shared), first(rootless))
    flagged = tf.cast(~in_range | shared | rootless, tf.int32) + rejected
    return forest._replace(broken=any_in_row(flagged, slots)), faults


def most_children(forest: Forest) -> tf.Tensor:
    return tf.reduce_max(tf.pad(forest.children[:-1], [[0, 1]]))


def _rootless(above: tf.Tensor, longest: tf.Tensor) -> tf.Tensor:
    """The nodes in or under a cycle, which jumps of 1, 2, 4... levels never take past a root."""
    spare = tf.size(above) - 1
    # Where each parent precedes its children, as in preorder, there is no cycle to look for.
    unordered = tf.reduce_any((above >= tf.range(spare + 1)) & (above < spare))
    _, reached = tf.while_loop(
        lambda jump, up: unordered & (jump < longest) & (tf.reduce_min(up) < spare),
        lambda jump, up: (2 * jump, tf.gather(up, up)),
        (1, above),
    )
    return unordered & (reached < spare)


# Facts about whole paths and subtrees, in a number of rounds logarithmic in the depth.
#
# In each round every node's pointer jumps to where its target points, so it reaches twice as far
# up. The rounds are bounded by the number of nodes too, since a cycle may have gone unvalidated.


@on_host
def leaf_counts(forest: Forest) -> tf.Tensor:
    """The leaves under each node, from a walk that enters it, visits its children, and leaves it.

    Each node has two stops on the walk, and each stop counts the leaves that are yet to be entered.
    """
    size, parent = tf.size(forest.parent), forest.parent
    slots, spare = tf.range(size), size - 1
    leaf = tf.equal(forest.children, 0) | tf.equal(slots, spare)
    first_child = take(forest.order, tf.minimum(splits_of(forest.children)[:-1], size))
    following = take(forest.order, scatter_sum(slots, forest.order, size) + 1, spare)
    has_sibling = tf.equal(tf.gather(parent, following), parent) & (parent < spare)
    after_entering = tf.where(leaf, size + slots, first_child)
    stops = tf.concat([after_entering, tf.where(has_sibling, following, size + parent)], 0)
    counts, _ = _jump(tf.pad(tf.cast(leaf, tf.int32), [[0, size]]), stops)
    return counts[:size] - counts[size:]


@on_host
def depths_and_branches(forest: Forest) -> tuple[tf.Tensor, tf.Tensor]:
    """Each node's depth, and its branch: the child of a root that is the node or its ancestor.

    A root is its own branch.
    """
    slots, spare = tf.range(tf.size(forest.parent)), tf.size(forest.parent) - 1
    deep = tf.gather(forest.parent, forest.parent) < spare  # whether the node has a grandparent
    up = tf.where(deep, forest.parent, slots)
    below, branch = _jump(tf.cast(deep, tf.int32), up)
    return below + tf.cast(forest.parent < spare, tf.int32), branch


def _jump(values: tf.Tensor, up: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum of `values` along each path of pointers, and its end, which points to itself."""

    def unfinished(reach: tf.Tensor, _: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
        return (reach < tf.size(up)) & tf.reduce_any(tf.not_equal(tf.gather(up, up), up))

    def step(reach: tf.Tensor, values: tf.Tensor, up: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return 2 * reach, values + tf.gather(values, up), tf.gather(up, up)

    any_length = tf.TensorShape([None])
    invariants = (tf.TensorShape([]), any_length, any_length)
    return tf.while_loop(unfinished, step, (tf.constant(1), values, up), invariants)[1:]
