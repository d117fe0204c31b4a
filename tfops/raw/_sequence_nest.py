"""Grouping the steps of each row into inner rows."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, running_totals, sum_or_drop
from tfops._core.op import one_call
from tfops._core.packing import packing_for
from tfops._core.room import carry_longest, has_room, ragged_op
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    require_none,
    slots_of,
    splits_of,
    with_innermost,
)
from tfops.raw._sequence_gather import check_ids

NEST_RULE = "`ids` must not repeat an id after a -1, which would join two words"


@ragged_op
def sequence_nest(x: tf.RaggedTensor, ids: tf.RaggedTensor) -> tf.RaggedTensor:
    """Nest each innermost row, so that its inner row `i` holds the steps with the id `i`.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        ids: An integer for each step. Ids must not decrease within a row. A skipped id makes an
            empty inner row, and a step with -1 is dropped. An id must not come again after a -1.

    Returns:
        `[rows, (last id + 1), (steps), ...]`.

    >>> x, ids = tf.ragged.constant([[1, 2, 3, 4]]), tf.ragged.constant([[-1, 0, 0, 2]])
    >>> tfops.raw.sequence_nest(x, ids).to_list()
    [[[2, 3], [], [4]]]
    """
    check_ids("ids", ids)
    ids = check_ids("ids", checks.same_steps("ids", ids, checks.ragged("x", x), "`x`"))
    values, outer, inner = nest(x.flat_values, innermost_splits(x), ids)
    inner = on_host(tf.cast)(inner, x.row_splits.dtype)
    carry_longest(innermost_splits(x), inner, None)
    nested = with_innermost(
        x, tf.RaggedTensor.from_row_splits(values, inner, validate=False), outer
    )
    carry_longest(innermost_splits(x), nested.nested_row_splits[-2], None)
    return nested


@one_call(1, 1, 1)
def nest(x: tf.Tensor, splits: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
    """The steps that are kept, and the splits of the outer and the inner rows."""
    kept, *nested = _nested(checked_splits("x", tf.shape(x)[0], splits), ids)
    return [packing_for(kept).pack(x), *nested]


@on_host
def _nested(splits: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
    slots = slots_of(splits, tf.size(ids))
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
    # How far the id rises at each step. A row's rises add up to its last id plus 1.
    rises = tf.where(kept, ids - last, 0)
    count = tf.reduce_sum(tf.cast(rises, tf.int64))
    message = f"`ids` must make at most {checks.MAX_ROWS} inner rows in all. Received: {{}}"
    rises = checks.require(rises, count <= checks.MAX_ROWS, message, count)
    opened, count = splits_of(rises), tf.reduce_sum(rises)
    if has_room():
        count = tf.size(ids)
        message = (
            "Under `tfops.jit`, `ids` must not skip so many that there are more inner rows than "
            "steps. Received: {} inner rows, with room for {}"
        )
        rises = checks.require(rises, opened[-1] <= count, message, opened[-1], count)
    inner = running_totals(tf.cast(kept, tf.int32), opened[1:], count + 1)
    return [checks.after(rises, kept), tf.gather(opened, splits), inner]
