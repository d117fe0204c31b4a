"""Raising an error that names the first malformed tree."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import spread
from tfops._ops.tree.forest import Faults, Forest


def report_parents(forest: Forest, faults: Faults) -> Forest:
    stray, cycle = faults.out_of_range, faults.cycle
    parent = checks.require(
        forest.parent,
        stray.tree < 0,
        "`parents` must hold -1 for a root, or an index from 0 within the row. "
        "Received: tree {} has the parent {}, out of range for its {} nodes",
        *(stray.tree, stray.parent, stray.nodes),
    )
    parent = checks.require(
        parent,
        cycle.tree < 0,
        "`parents` must have no cycle, and -1 for each root. "
        "Received: tree {} has a cycle at or above node {}",
        *(cycle.tree, cycle.node),
    )
    return forest._replace(parent=parent)


def report_edges(forest: Forest, faults: Faults) -> Forest:
    """An edge set counts its nodes from 1."""
    stray, shared, cycle = faults
    parent = checks.require(
        forest.parent,
        stray.tree < 0,
        "`edge_set` must number the nodes of a tree with e edges from 1 to e + 1. "
        "Received: tree {} has an edge from {} to {}, out of range for its {} nodes",
        *(stray.tree, stray.parent + 1, stray.node + 1, stray.nodes),
    )
    parent = checks.require(
        parent,
        shared.tree < 0,
        "`edge_set` must list (parent, child) pairs, in that order, with one parent to a node. "
        "Received: tree {} has two parents for node {}",
        *(shared.tree, shared.node + 1),
    )
    parent = checks.require(
        parent,
        cycle.tree < 0,
        "`edge_set` must have no cycle. Received: tree {} has a cycle at or above node {}",
        *(cycle.tree, cycle.node + 1),
    )
    return forest._replace(parent=parent)


def same_rows(result: tf.Tensor, name: str, rows: tf.Tensor, trees: tf.Tensor) -> tf.Tensor:
    message = f"`{name}` must have a row for each tree. Received: {{}} rows for {{}} trees"
    return checks.require(result, tf.equal(rows, trees), message, rows, trees)


def require_rows(
    result: tf.Tensor, wrong: tf.Tensor, message: str, *details: tf.Tensor
) -> tf.Tensor:
    """Raise for the first `wrong` tree, with its number and its entry of each of `details`."""
    rows = tf.size(wrong)
    first = tf.reduce_min(tf.concat([tf.where(wrong, tf.range(rows), rows), [rows]], 0))
    return checks.require(
        result, tf.equal(first, rows), message, first, *(spread(x, first) for x in details)
    )
