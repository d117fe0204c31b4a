"""Pooling the nodes of each tree, or of its parts."""

import fractions
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import ascending, on_host, places_or_all, take
from tfops._core.packing import pick
from tfops._core.room import ragged_op
from tfops._core.rows import (
    Slots,
    checked_splits,
    lengths_of,
    require_rows,
    slots_of,
    splits_by,
    splits_of,
    with_innermost,
)
from tfops.raw._sequence_pool import pool_rows
from tfops.raw._tree.forest import Forest, depths_and_branches
from tfops.raw._tree.inner import nan_where
from tfops.raw._tree.links import check_trees, over_forest

POOL_TYPES = ("max", "sum", "average", "mean", "sqrt", "root", "three_way")
TOP, LEFT, RIGHT = range(3)
# For each node: whether it is a member, and of which of its row's parts.
Members = tuple[tf.Tensor, tf.Tensor | int]


@ragged_op
def tree_pool(
    nodes: tf.RaggedTensor,
    parents: Any,
    pool_type: str = "max",
    *,
    top_fraction: float = 0.6,
    pad_value: float = 0.0,
    validate: bool = True,
    edge_set: Any = None,
) -> tf.Tensor:
    """Reduce each tree or forest to one vector.

    `"three_way"` is from Mou et al. (arXiv:1409.5718). The top holds the nodes whose depth, from 0,
    is below `top_fraction` times the row's number of levels. A lower node is left if the root's
    child that it comes under, or is, has the position `p <= 0.5`, and right if `p >= 0.5`.

    Args:
        nodes, parents, validate, edge_set: As for `ragged_tree_conv`, which defines `p`.
        pool_type: `"max"`, `"sum"`, `"average"`, `"mean"` or `"sqrt"`, as for `sequence_pool`;
            `"root"`, the mean of the roots; or `"three_way"`, the maxima of the top, the lower
            left and the lower right, end to end.
        top_fraction: From 0 to 1, for `"three_way"`.
        pad_value: The result for an empty row or part.

    Returns:
        `[rows, features]`, or `[rows, 3 * features]` for `"three_way"`. `"root"` also takes integer
        labels `[rows, (nodes)]`, of trees with one root each, and gives `[rows]`.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [3.0]]], ragged_rank=1)
    >>> parents = tf.ragged.constant([[-1, 0, 0]])
    >>> tfops.raw.tree_pool(nodes, parents, "three_way", top_fraction=0.5).numpy().tolist()
    [[1.0, 2.0, 3.0]]
    """
    if holds_labels(checks.ragged("nodes", nodes), pool_type):
        return _root_labels(nodes, parents, edge_set, pad_value, bool(validate))
    pooled = pool(
        nodes,
        check_trees(nodes, parents, edge_set),
        pool_type=checks.choice("pool_type", pool_type, POOL_TYPES),
        top_fraction=check_top_fraction(top_fraction),
        pad_value=repr(checks.number("pad_value", pad_value)),
        validate=bool(validate),
    )
    return with_innermost(nodes, pooled, None)


def holds_labels(nodes: Any, pool_type: str) -> bool:
    return pool_type == "root" and tf.as_dtype(nodes.dtype).is_integer


def _root_labels(nodes: Any, parents: Any, edge_set: Any, pad_value: Any, validate: bool) -> Any:
    if checks.number("pad_value", pad_value) % 1 != 0:
        raise ValueError(f"For labels, `pad_value` must be whole. Received: pad_value={pad_value}")
    shapes = nodes.with_values(tf.zeros([tf.shape(nodes.flat_values)[0], 1]))
    links = check_trees(shapes if nodes.ragged_rank == 1 else nodes, parents, edge_set)
    labels = _at_roots(nodes, links, pad_value=int(pad_value), validate=validate)
    return with_innermost(nodes, labels, None)


@over_forest
@on_host
def _at_roots(x: tf.Tensor, splits: tf.Tensor, forest: Forest, *, pad_value: int) -> tf.Tensor:
    splits, roots = checked_splits("nodes", tf.shape(x)[0], splits), _is_root(forest)
    before = tf.gather(splits_of(tf.cast(roots, tf.int32)), splits)
    counts, total = lengths_of(before), tf.size(roots)
    places = take(ascending(tf.cast(~roots, tf.int32)), before[:-1])
    message = "For labels, each tree must have one root. Received: tree {} has {} roots"
    places = require_rows(tf.where(counts > 0, places, total), counts > 1, message, counts)
    return take(x, places, pad_value)


def check_top_fraction(value: Any) -> float:
    if not 0 <= checks.number("top_fraction", value) <= 1:
        raise ValueError(f"`top_fraction` must be from 0 to 1. Received: top_fraction={value!r}")
    return float(value)


@over_forest
def pool(
    x: tf.Tensor,
    splits: tf.Tensor,
    forest: Forest,
    *,
    pool_type: str,
    top_fraction: float,
    pad_value: str,
) -> tf.Tensor:
    splits = checked_splits("nodes", tf.shape(x)[0], splits)
    slots = slots_of(splits, tf.shape(x)[0])
    rows, row = tf.size(splits) - 1, slots.row
    if pool_type == "root":
        pooled = _by_part(x, row, rows, [(_is_root(forest), 0)], 1, "average", pad_value)
    elif pool_type == "three_way":
        members = _three_ways(forest, slots, top_fraction)
        pooled = _by_part(x, row, rows, members, 3, "max", pad_value)
    else:
        pooled = pool_rows(x, splits, pool_type=pool_type, pad_value=pad_value)
    return pooled + nan_where(_broken(forest, splits), x.dtype)[:, None]


@on_host
def _is_root(forest: Forest) -> tf.Tensor:
    return tf.equal(forest.parent[:-1], tf.size(forest.parent) - 1)


@on_host
def _broken(forest: Forest, splits: tf.Tensor) -> tf.Tensor:
    """Which trees failed validation, whose checks run before `forest.parent` is read."""
    first = splits[:-1]
    flags = tf.gather(forest.broken, first) | (tf.gather(forest.parent, first) < 0)
    return flags & (lengths_of(splits) > 0)


@on_host
def _three_ways(forest: Forest, slots: Slots, top_fraction: float) -> list[Members]:
    """A node under the root's middle child is in both lower parts, so it is listed again."""
    depth, branch = (y[:-1] for y in depths_and_branches(forest))
    levels = _levels(depth, slots)
    # In integers, since 0.55 * 100 is above 55 in floats, and converters have no float64.
    share = fractions.Fraction(top_fraction).limit_denominator(2**30)
    top = tf.cast(depth, tf.int64) * share.denominator < tf.cast(levels, tf.int64) * share.numerator
    gaps = tf.gather(forest.children, tf.gather(forest.parent, branch)) - 1
    side = 2 * tf.gather(forest.rank, branch) - gaps  # has the sign of p - 0.5
    lower = ~top & (depth > 0)
    part = tf.where(top, TOP, tf.where(side > 0, RIGHT, LEFT))
    return [(top | lower, part), (lower & tf.equal(side, 0), RIGHT)]


def _levels(depth: tf.Tensor, slots: Slots) -> tf.Tensor:
    """For each node, the number of depths in its row. tf2onnx has no integer segment maximum."""
    # Nodes on a cycle get an arbitrary depth, so clip it. Validation reports them.
    marks = slots.begin + tf.minimum(depth, tf.maximum(slots.length - 1, 0))
    deepest = tf.gather(ascending(marks), tf.maximum(slots.begin + slots.length - 1, 0))
    return tf.gather(marks, deepest) - slots.begin + 1


def _by_part(
    x: tf.Tensor,
    row: tf.Tensor,
    rows: tf.Tensor,
    members: list[Members],
    parts: int,
    pool_type: str,
    pad_value: str,
) -> tf.Tensor:
    """Lay out the members of each part as a row of its own, and pool those."""
    sources, splits = _grouped(row, rows, members, parts)
    grouped = pick(x, sources)
    pooled = pool_rows(grouped, splits, pool_type=pool_type, pad_value=pad_value)
    return tf.reshape(pooled[:-1], [rows, parts * x.shape[1]])


@on_host
def _grouped(
    row: tf.Tensor, rows: tf.Tensor, members: list[Members], parts: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The nodes by part, and the splits. Any listed node that isn't wanted goes to a last part."""
    nodes, ids, total = [], [], tf.size(row)
    for wanted, part in members:
        listed = places_or_all(wanted)
        nodes.append(tf.gather(tf.where(wanted, tf.range(total), total), listed))
        ids.append(tf.gather(tf.where(wanted, row * parts + part, rows * parts), listed))
    joined = tf.concat(ids, 0)
    order = ascending(joined)
    return tf.gather(tf.concat(nodes, 0), order), splits_by(joined, order, rows * parts + 1)
