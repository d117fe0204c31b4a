"""Reading parents or an edge set as a `Forest`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import first_of, on_host, sum_or_drop, take
from tfops._core.op import notes_on, one_call
from tfops._core.packing import as_rows, pad_rows, padding_mask
from tfops._core.room import opened
from tfops._core.rows import (
    checked_splits,
    lengths_of,
    require_none,
    require_rows,
    slots_of,
    splits_of,
)
from tfops.raw._tree.forest import Faults, Forest, link

Given = Callable[[tf.Tensor], tf.Tensor]  # the link in a slot, as the caller wrote it
PADDING_RULE = "`parents` must be padded with -1, so that padding can be told from a masked node"


def check_trees(nodes: Any, parents: Any, edge_set: Any) -> Any:
    """Check the arguments of a raw op. Returns the ragged parents or the padded edge set."""
    if checks.ragged_batch("nodes", nodes).shape.rank != 3:
        raise ValueError(
            f"`nodes` must have shape [rows, (nodes), features]. Received: shape {nodes.shape}"
        )
    if edge_set is not None and parents is not None:
        raise ValueError("`parents` must be None when `edge_set` is given. Received: both")
    if edge_set is not None:
        return check_edge_set(edge_set)
    if checks.ragged("parents", parents).shape.rank != 2:
        raise ValueError(
            f"`parents` must have shape [rows, (nodes)]. Received: shape {parents.shape}"
        )
    return parents


def over_forest(body: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `body(x, splits, forest, *weights, **options)` into a function of a batch of trees.

    That takes `(nodes, links, *weights, validate, **options)`, with `links` from `check_trees`.
    """

    @one_call(1, 1, 1, 1, 0, 0, 0)
    def by_parents(x: Any, splits: Any, *rest: Any, validate: bool, **options: Any) -> Any:
        forest = from_parents(tf.shape(x)[0], splits, *rest[:2], validate=validate)
        return body(x, splits, forest, *rest[2:], **options)

    @one_call(1, 1, 2, 0, 0, 0)
    def by_edges(x: Any, splits: Any, *rest: Any, validate: bool, **options: Any) -> Any:
        forest = from_edges(tf.shape(x)[0], splits, rest[0], validate=validate)
        return body(x, splits, forest, *rest[1:], **options)

    def run(nodes: tf.RaggedTensor, links: Any, *weights: tf.Tensor, **options: Any) -> Any:
        x, splits = nodes.values, nodes.row_splits
        if isinstance(links, tf.RaggedTensor):
            return by_parents(x, splits, links.values, links.row_splits, *weights, **options)
        return by_edges(x, splits, links, *weights, **options)

    return run


@on_host
def from_parents(
    total: tf.Tensor,
    splits: tf.Tensor,
    parents: tf.Tensor,
    own_splits: tf.Tensor,
    *,
    validate: bool,
) -> Forest:
    """In a graph, a stack of layers links its trees once: the `parents` tensor keeps the result."""
    splits, ids = checked_splits("nodes", total, splits), checks.ids("parents", parents)
    given = checked_splits("parents", tf.shape(parents)[0], own_splits)
    given = same_rows(given, "parents", tf.size(given) - 1, tf.size(splits) - 1)
    if not validate:
        return _linked(total, splits, ids, given, validate=False)

    def if_equal(result: tf.Tensor) -> tf.Tensor:
        return require_rows(
            result,
            tf.not_equal(*(lengths := (lengths_of(splits), lengths_of(given)))),
            "`parents` must have one entry for each node, so rows of equal length. "
            "Received: tree {} has {} nodes and {} parents",
            *lengths,
        )

    known = notes_on(parents)
    if forest := known.get(own_splits.ref()):
        return forest._replace(parent=if_equal(forest.parent))
    known[own_splits.ref()] = forest = _linked(total, if_equal(splits), ids, given, validate=True)
    return forest


def _linked(
    total: tf.Tensor, splits: tf.Tensor, parents: tf.Tensor, own_splits: tf.Tensor, validate: bool
) -> Forest:
    lengths, given, values = lengths_of(splits), lengths_of(own_splits), _narrowed(parents)
    slots = slots_of(splits, total + 1)
    # Read row by row, so that a row of the wrong length doesn't shift the parents of later ones.
    real = slots.step < take(tf.minimum(lengths, given), slots.row)
    places = tf.where(real, tf.gather(own_splits, slots.row) + slots.step, tf.size(values))
    parent = take(values, places, -1)
    rejected = take(tf.cast(tf.not_equal(lengths, given), tf.int32), slots.row)
    forest, faults = link(parent, None, slots, rejected, validate=validate)

    def received(slot: tf.Tensor) -> tf.Tensor:
        return take(parents, tf.gather(places, slot))

    return report_parents(forest, faults, received) if validate else forest


def node_mask(nodes: tf.Tensor, edge_set: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
    """The first `edges + 1` nodes of each padded tree, among those that `mask` leaves."""
    trees, width = checks.padded_size("nodes", nodes)
    return _first_nodes(trees, width, edge_set, mask)


@on_host
def _first_nodes(trees: Any, width: Any, edge_set: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    edge_set = same_rows(edge_set, "edge_set", tf.shape(edge_set)[0], trees)
    edges = _count(_is_edge(edge_set))[:, None]
    if mask is None:
        return tf.range(width) <= edges
    return mask & (tf.cumsum(tf.cast(mask, tf.int32), 1, exclusive=True) <= edges)


@on_host
def check_edge_set(value: object) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        if value.ragged_rank == 1:  # unlike `to_tensor`, this converts to LiteRT
            value = pad_rows(value.values, padding_mask(value, name="edge_set"))
        else:
            longest = tf.reduce_max(tf.pad(value.row_lengths(), [[0, 1]]))
            rows, longest = checks.batch_size("edge_set", value.nrows(), longest)
            value = value.to_tensor(shape=[rows, longest, *[-1] * (value.shape.rank - 2)])
    edge_set = checks.ids("edge_set", checks.dense("edge_set", value))
    if not edge_set.shape.is_compatible_with([None, None, 2]):
        raise ValueError(
            f"`edge_set` must have shape [batch, edges, 2]. Received: shape {edge_set.shape}"
        )
    return tf.ensure_shape(edge_set, [None, None, 2])


@on_host
def from_edges(
    total: tf.Tensor, splits: tf.Tensor, edge_set: tf.Tensor, *, validate: bool
) -> Forest:
    """A row with no nodes may go with no edges."""
    splits = checked_splits("nodes", total, splits)
    lengths = lengths_of(splits)
    edge_set = same_rows(edge_set, "edge_set", tf.shape(edge_set)[0], tf.size(lengths))
    given, edge_set = edge_set, _narrowed(edge_set)
    is_edge = _is_edge(edge_set)
    edges = _count(is_edge)
    halves = _count(is_edge & (tf.equal(edge_set[:, :, 0], 0) | tf.equal(edge_set[:, :, 1], 0)))
    unequal = tf.not_equal(tf.maximum(lengths, 1), edges + 1)
    if validate:
        splits = require_rows(
            splits,
            halves > 0,
            "In `edge_set`, node ids start at 1, and 0 appears only in the padding (0, 0). "
            "Received: tree {} has {} edges with exactly one 0",
            halves,
        )
        splits = require_rows(
            splits,
            unequal,
            "`edge_set` must have one edge fewer than its tree has unmasked nodes. "
            "Received: tree {} has {} nodes and {} edges",
            lengths,
            edges,
        )
    slots = slots_of(splits, total + 1)
    # List each tree's edges, in order, in the slots of its nodes. Padding edges go to none.
    order = tf.cumsum(tf.cast(is_edge, tf.int32), 1, exclusive=True)
    kept = is_edge & (order < lengths[:, None])
    places = tf.reshape(tf.where(kept, splits[:-1, None] + order, slots.size), [-1])
    listed = sum_or_drop(tf.reshape(edge_set, [-1, 2]), places, slots.size)
    parent, child = tf.unstack(listed - 1, 2, axis=1)
    rejected = take(tf.cast(unequal, tf.int32) + halves, slots.row)
    forest, faults = link(parent, child, slots, rejected, validate=validate)

    def received(slot: tf.Tensor) -> tf.Tensor:
        here = tf.equal(places, slot)
        return tf.reduce_sum(tf.reshape(given, [-1, 2]) * tf.cast(here, given.dtype)[:, None], 0)

    return report_edges(forest, faults, received) if validate else forest


def _narrowed(ids: tf.Tensor) -> tf.Tensor:
    """Cast `ids` to int32, so that an id too large for it stays out of range."""
    if ids.dtype == tf.int64:
        ids = tf.maximum(tf.minimum(ids, tf.int32.max), tf.int32.min)
    return tf.cast(ids, tf.int32)


def _is_edge(edge_set: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(edge_set[:, :, 0], 0) | tf.not_equal(edge_set[:, :, 1], 0)


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int32), 1)


# Raising an error that names the first malformed tree.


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
    rows = as_rows(opened(mask))
    kept = tf.cast(rows.values, tf.bool)
    splits = checked_splits("mask", tf.size(kept), rows.row_splits)
    slots = slots_of(splits, tf.size(kept))
    lost = ~kept & (slots.length > 0)  # filler has no row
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
        take(slots.row, first),
        take(slots.step, first),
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
