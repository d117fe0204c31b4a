"""Raising an error that names the first malformed tree."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import first_of, on_host
from tfops._core.packing import as_rows
from tfops._core.row_checks import require_none
from tfops._core.rows import checked_splits, slots_of, splits_of, spread
from tfops._ops.tree.forest import Faults, Forest

Given = Callable[[tf.Tensor], tf.Tensor]  # the link in a slot, as the caller wrote it
PADDING_RULE = "`parents` must be padded with -1, so that padding can be told from a masked node"


def report_parents(forest: Forest, faults: Faults, given: Given) -> Forest:
    stray, cycle = faults.out_of_range, faults.cycle
    parent = checks.require(
        forest.parent,
        stray.tree < 0,
        "`parents` must hold -1 for a root, or an index from 0 within the row. "
        "Received: tree {} has the parent {}, out of range for its {} nodes",
        *(stray.tree, given(stray.slot), stray.nodes),
    )
    parent = checks.require(
        parent,
        cycle.tree < 0,
        "`parents` must have no cycle, and -1 for each root; they count only the nodes that no "
        "mask drops. Received: tree {} has a cycle at or above node {}",
        *(cycle.tree, cycle.node),
    )
    return forest._replace(parent=parent)


def report_edges(forest: Forest, faults: Faults, given: Given) -> Forest:
    """An edge set counts its nodes from 1."""
    stray, shared, cycle = faults
    parent = checks.require(
        forest.parent,
        stray.tree < 0,
        "`edge_set` must number the nodes of a tree with e edges from 1 to e + 1. "
        "Received: tree {} has an edge from {} to {}, out of range for its {} nodes",
        *(stray.tree, *tf.unstack(given(stray.slot), 2), stray.nodes),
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


@on_host
def keep_numbering(parents: Any, mask: Any) -> Any:
    """Return `parents` once the mask, laid out like them, is known to drop nothing but padding.

    In a padded batch, the padding may come before or after the nodes. A ragged one has none.
    """
    rows = as_rows(mask)
    kept = tf.cast(rows.values, tf.bool)
    splits = checked_splits("mask", tf.size(kept), rows.row_splits)
    slots = slots_of(splits, tf.size(kept))
    lost = ~kept
    # A masked node is padding unless it has kept nodes on both sides.
    if not isinstance(mask, tf.RaggedTensor):
        before = splits_of(tf.cast(kept, tf.int32))
        ends = [tf.gather(before, x) for x in (slots.begin, slots.begin + slots.length)]
        lost &= (ends[0] < before[1:]) & (before[1:] < ends[1])
    first = first_of(lost)
    values = checks.require(
        getattr(parents, "values", parents),
        tf.equal(first, slots.size),
        "`mask` must drop only padding, since dropping a node would change the tree. "
        "With `Embedding(mask_zero=True)`, give no node the id 0. "
        "Received: tree {} has its node {} masked",
        spread(slots.row, first),
        spread(slots.step, first),
    )
    return parents.with_values(values) if isinstance(parents, tf.RaggedTensor) else values


@on_host
def only_padding(parents: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return padded `parents` once no masked node has a parent, as a real one with id 0 would."""
    flat, width = tf.reshape(checks.ids("parents", parents), [-1]), tf.shape(parents)[1]
    slots, masked = tf.range(tf.size(flat)), ~tf.cast(tf.reshape(mask, [-1]), tf.bool)
    return require_none(
        parents,
        masked & (flat >= 0) & (flat < tf.cast(width, flat.dtype)),
        PADDING_RULE + ". With `Embedding(mask_zero=True)`, give no node the id 0, which "
        "`StringLookup` uses for unknown labels unless it has a `mask_token`. "
        "Received: tree {} has its node {} masked, with the parent {}",
        *(slots // width, slots % width, flat),
    )


def same_rows(result: tf.Tensor, name: str, rows: tf.Tensor, trees: tf.Tensor) -> tf.Tensor:
    message = f"`{name}` must have a row for each tree. Received: {{}} rows for {{}} trees"
    return checks.require(result, tf.equal(rows, trees), message, rows, trees)
