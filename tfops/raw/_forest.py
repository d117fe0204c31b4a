"""Turning parents or edges into flat links between nodes, and checking that they form trees."""

from typing import NamedTuple

import tensorflow as tf

from tfops.raw import _checks
from tfops.raw._kernel import kernel
from tfops.raw._ladder import size_for
from tfops.raw._rows import Slots, checked_splits, lengths_of, slots_of, spread


class Forest(NamedTuple):
    """One entry for each slot of the padded flat nodes."""

    parent: tf.Tensor  # the parent's slot; for a root, the last slot, which is spare
    rank: tf.Tensor  # the place among its siblings
    siblings: tf.Tensor  # their number, the node included
    broken: tf.Tensor  # whether validation rejected its tree


def from_parents(nodes: tf.RaggedTensor, parents: tf.RaggedTensor, validate: bool) -> Forest:
    size, splits = _layout(nodes)
    values = _checks.ids("parents", parents.flat_values)
    own_splits = checked_splits("parents", parents)
    own_splits = _same_rows(own_splits, "parents", tf.size(own_splits) - 1, tf.size(splits) - 1)
    lengths, given = lengths_of(splits), lengths_of(own_splits)
    unequal = tf.not_equal(lengths, given)
    if validate:
        splits = _require_rows(
            splits,
            unequal,
            "`parents` must have one entry for each node, so rows of equal length. "
            "Received: tree {} has {} nodes and {} parents",
            lengths,
            given,
        )
    slots = slots_of(splits, size)
    # Read row by row, so that a row of the wrong length doesn't shift the parents of later ones.
    real = slots.step < spread(tf.minimum(lengths, given), slots.row)
    places = tf.where(real, tf.gather(own_splits, slots.row) + slots.step + 1, 0)
    parent = tf.gather(tf.concat([[-1], values], 0), places)
    child = tf.where(real, slots.step, -1)
    rejected = spread(tf.cast(unequal, tf.int32), slots.row)
    forest, faults = _link(parent, child, slots, rejected, validate=validate)
    return _report(forest, faults, _PARENT_RULES) if validate else forest


def node_mask(nodes: tf.Tensor, edge_set: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
    """The first `edges + 1` nodes of each padded tree, among those that `mask` leaves."""
    edge_set = _same_rows(edge_set, "edge_set", tf.shape(edge_set)[0], tf.shape(nodes)[0])
    edges = _count(_is_edge(edge_set))[:, None]
    if mask is None:
        return tf.range(tf.shape(nodes)[1]) <= edges
    return mask & (tf.cumsum(tf.cast(mask, tf.int32), 1, exclusive=True) <= edges)


def check_edge_set(value: object) -> tf.Tensor:
    edge_set = _checks.ids("edge_set", _checks.dense("edge_set", value))
    if not edge_set.shape.is_compatible_with([None, None, 2]):
        raise ValueError(
            f"`edge_set` must have shape [batch, edges, 2]. Received: shape {edge_set.shape}"
        )
    return tf.ensure_shape(edge_set, [None, None, 2])


def from_edges(nodes: tf.RaggedTensor, edge_set: tf.Tensor, validate: bool) -> Forest:
    """A row with no nodes may go with no edges."""
    size, splits = _layout(nodes)
    lengths = lengths_of(splits)
    edge_set = _same_rows(edge_set, "edge_set", tf.shape(edge_set)[0], tf.size(lengths))
    is_edge = _is_edge(edge_set)
    edges = _count(is_edge)
    halves = _count(is_edge & (tf.equal(edge_set[:, :, 0], 0) | tf.equal(edge_set[:, :, 1], 0)))
    unequal = tf.not_equal(tf.maximum(lengths, 1), edges + 1)
    if validate:
        splits = _require_rows(
            splits,
            halves > 0,
            "In `edge_set`, node ids start at 1, and 0 appears only in the padding (0, 0). "
            "Received: tree {} has {} edges with exactly one 0",
            halves,
        )
        splits = _require_rows(
            splits,
            unequal,
            "`edge_set` must have one edge fewer than its tree has nodes. "
            "Received: tree {} has {} nodes and {} edges",
            lengths,
            edges,
        )
    slots = slots_of(splits, size)
    # List each tree's edges, in order, in the slots of its nodes. The others add zeros to slot 0.
    order = tf.cumsum(tf.cast(is_edge, tf.int32), 1, exclusive=True)
    kept = tf.cast(is_edge & (order < lengths[:, None]), tf.int32)
    places = tf.reshape((splits[:-1, None] + order) * kept, [-1])
    listed = tf.reshape(edge_set * kept[:, :, None], [-1, 2])
    parent, child = tf.unstack(tf.math.unsorted_segment_sum(listed, places, size) - 1, 2, axis=1)
    rejected = spread(tf.cast(unequal, tf.int32) + halves, slots.row)
    forest, faults = _link(parent, child, slots, rejected, validate=validate)
    from_one = tf.constant([0, 1, 1, 0])
    return _report(forest, faults + from_one, _EDGE_RULES) if validate else forest


# For each fault of `_link`: the message, and which of (tree, parent, child, nodes) it shows.
_PARENT_RULES = {
    0: (
        "`parents` must hold -1 for a root, or an index from 0 within the row. "
        "Received: tree {} has the parent {}, out of range for its {} nodes",
        (0, 1, 3),
    ),
    2: (
        "`parents` must have no cycle, and -1 for each root. "
        "Received: tree {} has a cycle at or above node {}",
        (0, 2),
    ),
}
_EDGE_RULES = {
    0: (
        "`edge_set` must number the nodes of a tree with e edges from 1 to e + 1. "
        "Received: tree {} has an edge from {} to {}, out of range for its {} nodes",
        (0, 1, 2, 3),
    ),
    1: (
        "`edge_set` must list (parent, child) pairs, in that order, with one parent to a node. "
        "Received: tree {} has two parents for node {}",
        (0, 2),
    ),
    2: ("`edge_set` must have no cycle. Received: tree {} has a cycle at or above node {}", (0, 2)),
}


def _layout(nodes: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
    return size_for(tf.shape(nodes.flat_values)[0]), checked_splits("nodes", nodes)


def _is_edge(edge_set: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(edge_set[:, :, 0], 0) | tf.not_equal(edge_set[:, :, 1], 0)


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int32), 1)


def _same_rows(result: tf.Tensor, name: str, rows: tf.Tensor, trees: tf.Tensor) -> tf.Tensor:
    message = f"`{name}` must have a row for each tree. Received: {{}} rows for {{}} trees"
    return _checks.require(result, tf.equal(rows, trees), message, rows, trees)


def _require_rows(
    result: tf.Tensor, wrong: tf.Tensor, message: str, *details: tf.Tensor
) -> tf.Tensor:
    """Raise for the first `wrong` tree, with its number and its entry of each of `details`."""
    rows = tf.size(wrong)
    first = tf.reduce_min(tf.concat([tf.where(wrong, tf.range(rows), rows), [rows]], 0))
    return _checks.require(
        result, tf.equal(first, rows), message, first, *(spread(x, first) for x in details)
    )


def _report(
    forest: Forest, faults: tf.Tensor, rules: dict[int, tuple[str, tuple[int, ...]]]
) -> Forest:
    parent = forest.parent
    for fault, (message, shown) in rules.items():
        found = tf.unstack(faults[fault], 4)
        parent = _checks.require(parent, found[0] < 0, message, *(found[i] for i in shown))
    return forest._replace(parent=parent)


@kernel
def _link(
    parent: tf.Tensor, child: tf.Tensor, slots: Slots, rejected: tf.Tensor, *, validate: bool
) -> tuple[Forest, tf.Tensor]:
    """Link a list of edges, in the order of siblings, with ids from 0 in each row and -1 for none.

    Edges out of range are dropped, so no link leaves its row. The second result has a row for each
    fault (out of range, two parents, cycle): its first (tree, parent, child, nodes), or tree -1.
    """
    size = tf.shape(parent)[0]
    spare, ones = size - 1, tf.ones_like(parent)
    in_range = (tf.minimum(parent, child) >= -1) & (tf.maximum(parent, child) < slots.length)
    linked = in_range & (tf.minimum(parent, child) >= 0)
    upper = tf.where(linked, slots.begin + parent, spare)
    lower = tf.where(linked, slots.begin + child, spare)

    children = tf.math.unsorted_segment_sum(ones, upper, size)
    order = tf.math.top_k(-upper, size).indices  # a stable sort by parent
    upper, lower = tf.gather(upper, order), tf.gather(lower, order)
    rank = tf.range(size) - tf.gather(tf.cumsum(children, exclusive=True), upper)
    by_node = tf.math.unsorted_segment_sum(tf.stack([ones, upper, rank], 1), lower, size)
    parents, above, rank = tf.unstack(by_node, 3, axis=1)
    above = tf.where(tf.equal(parents, 1), above, spare)
    rank = tf.where(above < spare, rank, 0)
    forest = Forest(above, rank, tf.gather(children, above), tf.zeros([size], tf.bool))
    if not validate:
        return forest, tf.zeros([0, 4], tf.int32)

    # Each round doubles the jump towards the root. A node that never passes it hangs from a cycle.
    longest = tf.reduce_max(slots.length)
    _, reached = tf.while_loop(
        lambda jump, up: (jump < longest) & (tf.reduce_min(up) < spare),
        lambda jump, up: (2 * jump, tf.gather(up, up)),
        (1, above),
    )
    wrong = tf.stack([~in_range, (parents > 1) & (slots.length > 0), reached < spare])
    first = tf.reduce_min(tf.where(wrong, tf.range(size), spare), 1)
    tree = tf.where(first < spare, tf.gather(slots.row, first), -1)
    node = tf.concat([tf.gather(child, first[:1]), tf.gather(slots.step, first[1:])], 0)
    faults = tf.stack([tree, tf.gather(parent, first), node, tf.gather(slots.length, first)], 1)
    flagged = tf.reduce_sum(tf.cast(wrong, tf.int32), 0) + rejected
    broken = tf.gather(tf.math.unsorted_segment_sum(flagged, slots.begin, size), slots.begin) > 0
    return forest._replace(broken=broken), faults
