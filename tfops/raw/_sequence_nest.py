"""Grouping the steps of each row into inner rows, and joining those again."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, running_totals, sum_or_drop, take
from tfops._core.op import one_call
from tfops._core.packing import packing_for
from tfops._core.room import carry_longest, has_room, length_bound, ragged_op, set_longest
from tfops._core.rows import (
    Slots,
    checked_splits,
    innermost_splits,
    lengths_of,
    require_none,
    same_outer_rows,
    slots_of,
    splits_of,
    with_innermost,
)
from tfops.raw._sequence_gather import check_ids

NEST_RULE = "`ids` must not repeat an id after a -1, which would join two words"


@ragged_op
def sequence_nest(
    x: tf.RaggedTensor, ids: tf.RaggedTensor, like: tf.RaggedTensor | None = None
) -> tf.RaggedTensor:
    """Nest each innermost row, so that its inner row `i` holds the steps with the id `i`.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        ids: An integer for each step. Ids must not decrease within a row. A skipped id makes an
            empty inner row, and a step with -1 is dropped. An id must not come again after a -1.
        like: Ragged rows with a step for each inner row to make. An id past the end of its row of
            `like` is an error. Its values aren't read.

    Returns:
        `[rows, (last id + 1), (steps), ...]`, or with `like`, `[rows, (its steps), (steps), ...]`.

    >>> x, ids = tf.ragged.constant([[1, 2, 3, 4]]), tf.ragged.constant([[-1, 0, 0, 2]])
    >>> tfops.raw.sequence_nest(x, ids).to_list()
    [[[2, 3], [], [4]]]
    """
    check_ids("ids", ids)
    ids = check_ids("ids", checks.same_steps("ids", ids, checks.ragged("x", x), "`x`"))
    given, words = (x.flat_values, innermost_splits(x), ids), []
    if like is not None:
        outer = innermost_splits(same_outer_rows("like", checks.ragged("like", like), x))
        words = [outer, tf.shape(like.flat_values)[0]]
    values, outer, inner = _nest(*given, *words)
    inner = on_host(tf.cast)(inner, (x if like is None else like).row_splits.dtype)
    carry_longest(given[1], inner, None)
    inner_rows = tf.RaggedTensor.from_row_splits(values, inner, validate=False)
    if like is not None:
        return like.with_flat_values(inner_rows)
    nested = with_innermost(x, inner_rows, outer)
    carry_longest(given[1], nested.nested_row_splits[-2], None)
    return nested


@one_call(1, 1, 1, 1, 0)
def _nest(x: tf.Tensor, splits: tf.Tensor, ids: tf.Tensor, *like: tf.Tensor) -> list[tf.Tensor]:
    """The steps that are kept, and the splits of the outer and the inner rows.

    `like` is its splits and its number of slots, if it is given.
    """
    kept, *nested = _nested(checked_splits("x", tf.shape(x)[0], splits), ids, *like)
    return [packing_for(kept).pack(x), *nested]


@on_host
def _nested(splits: tf.Tensor, ids: tf.Tensor, *like: tf.Tensor) -> list[tf.Tensor]:
    slots = slots_of(splits, tf.size(ids))
    ids, last = _checked(ids, slots)
    kept = ids >= 0
    # `places` has the inner row of each step plus 1. A dropped step only keeps the order.
    if like:
        outer, count = like
        outer = checked_splits("like", count, outer)
        words = take(lengths_of(outer), slots.row)
        ids = require_none(
            ids,
            ids >= words,
            "`ids` must be below the length of their row in `like`. "
            "Received: row {} has the id {}, and {} steps in `like`",
            *(slots.row, ids, words),
        )
        places, kept = tf.gather(outer, slots.row) + tf.maximum(ids, last) + 1, ids >= 0
    else:
        # How far the id rises at each step. A row's rises add up to its last id plus 1.
        rises, count = _counted(tf.where(kept, ids - last, 0))
        opened, kept = splits_of(rises), checks.after(rises, kept)
        outer, places = tf.gather(opened, splits), opened[1:]
    return [kept, outer, running_totals(tf.cast(kept, tf.int32), places, count + 1)]


def _checked(ids: tf.Tensor, slots: Slots) -> tuple[tf.Tensor, tf.Tensor]:
    """The ids once they are in order, and for each the last id before it in its row, or -1."""
    if has_room():
        ids = tf.where(slots.length > 0, ids, -1)
    ids = require_none(
        ids,
        (ids < -1) | (ids >= checks.MAX_ROWS),
        f"`ids` must be from 0 to {checks.MAX_ROWS - 1}, or -1 to drop a step. "
        "Received: row {} has the id {}",
        *(slots.row, ids),
    )
    ids, kept = tf.cast(ids, tf.int32), ids >= 0
    # `before` is the number of kept steps before each step. `earlier` is a 0 followed by the ids of
    # the kept steps.
    before = splits_of(tf.cast(kept, tf.int32))
    earlier = sum_or_drop(ids, tf.where(kept, before[1:], tf.size(ids) + 1), tf.size(ids) + 1)
    last = tf.where(
        before[:-1] > tf.gather(before, slots.begin), tf.gather(earlier, before[:-1]), -1
    )
    ids = require_none(
        ids,
        kept & (ids < last),
        "`ids` must never decrease within a row. Received: row {} has the id {} after {}",
        *(slots.row, ids, last),
    )
    follows_dropped = tf.concat([[False], ~kept], 0)[:-1]
    ids = require_none(
        ids,
        kept & follows_dropped & tf.equal(ids, last),
        NEST_RULE + ". For a tokenizer's pair of texts, number the second text's words on from the "
        "first's. Received: row {} has the id {} on both sides of one",
        *(slots.row, ids),
    )
    return ids, last


def _counted(rises: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The `rises` once they are within the limits, and the number of inner rows."""
    count = tf.reduce_sum(tf.cast(rises, tf.int64))
    message = f"`ids` must make at most {checks.MAX_ROWS} inner rows in all. Received: {{}}"
    rises = checks.require(rises, count <= checks.MAX_ROWS, message, count)
    count = tf.reduce_sum(rises)
    if not has_room():
        return rises, count
    message = (
        "Under `tfops.jit`, `ids` must not skip so many that there are more inner rows than steps, "
        "unless `like` is given. Received: {} inner rows, with room for {}"
    )
    room = tf.size(rises)
    return checks.require(rises, count <= room, message, count, room), room


@ragged_op
def sequence_unnest(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """Join the innermost rows that lie in the same row, which undoes `sequence_nest`.

    Args:
        x: `[rows, (inner rows), (steps), ...]`, or nested further, of any dtype.

    Returns:
        `[rows, (steps of all the inner rows), ...]`.

    >>> tfops.raw.sequence_unnest(tf.ragged.constant([[[2, 3], [], [4]], []])).to_list()
    [[2, 3, 4], []]
    """
    if checks.ragged("x", x).ragged_rank < 2:
        raise ValueError(
            "`x` must have nested ragged rows, of shape [rows, (inner rows), (steps), ...]. "
            f"Received: shape {x.shape}, ragged_rank={x.ragged_rank}"
        )
    *above, outer, inner = x.nested_row_splits
    total = tf.shape(x.flat_values)[0]
    joined = on_host(tf.cast)(_joined(outer, inner, total), outer.dtype)
    joined.set_shape(outer.shape)

    def longest(exact: bool) -> Any:
        if exact:
            return None
        rows, steps = length_bound(outer, tf.size(inner) - 1), length_bound(inner, total)
        most = tf.cast(rows, tf.int64) * tf.cast(steps, tf.int64)
        return tf.cast(tf.minimum(most, tf.cast(total, tf.int64)), tf.int32)

    if has_room():
        set_longest(joined, longest)
    return tf.RaggedTensor.from_nested_row_splits(x.flat_values, [*above, joined], validate=False)


@one_call(1, 1, 0)
@on_host
def _joined(outer: tf.Tensor, inner: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    outer = checked_splits("x", tf.size(inner) - 1, outer)
    return tf.gather(checked_splits("x", total, inner), outer)
