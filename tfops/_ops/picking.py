"""Picking steps by index, and grouping them by id, each within its own row."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, scatter_sum
from tfops._core.kernel import Source
from tfops._core.op import Op
from tfops._core.packing import Packing
from tfops._core.precision import widened
from tfops._core.row_checks import require_none, spoiled_if
from tfops._core.rows import checked_splits, lengths_of, slots_of, splits_of, spread
from tfops._core.spare_row import ordinary
from tfops._core.tracing import one_call

NEST_RULE = "`ids` must not repeat an id after a -1, which would join two words"


def check_ids(name: str, x: Any) -> tf.Tensor:
    """The flat values of ragged rows of integers."""
    if checks.ragged(name, x).flat_values.shape.rank != 1:
        raise ValueError(f"`{name}` must have one integer for each step. Received: shape {x.shape}")
    return checks.ids(name, x.flat_values)


def pick(x: tf.Tensor, sources: tf.Tensor) -> tf.Tensor:
    """The steps of `x`, of any dtype, at `sources`. The index after the last reads zeros."""
    if not x.dtype.is_floating:
        return on_host(_pick)(x, sources)
    return Op(_pick, _put_back)(x, layout=(sources,))


def _pick(x: tf.Tensor, sources: tf.Tensor) -> tf.Tensor:
    return Source.of(x).take(sources)


def _put_back(g: tf.Tensor, x: tf.Tensor, sources: tf.Tensor) -> tf.Tensor:
    return tf.cast(scatter_sum(widened(g), sources, tf.shape(x)[0] + 1)[:-1], x.dtype)


@one_call(1, 1, 1, 1)
def gather_rows(x: tf.Tensor, splits: tf.Tensor, indices: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
    total = tf.shape(x)[0]
    sources, wrong = _sources(checked_splits("x", total, splits), total, indices, own)
    return spoiled_if(wrong, pick(x, sources))


@on_host
def _sources(
    splits: tf.Tensor, total: tf.Tensor, indices: tf.Tensor, own: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The slot that each index reads, and whether it is out of range."""
    slots = slots_of(checked_splits("indices", tf.size(indices), own), tf.size(indices))
    lengths = lengths_of(splits)
    length = spread(lengths, slots.row)
    # False for the slots of a spare row, whose indices aren't checked.
    counts = spread(tf.cast(ordinary(lengths >= 0), tf.int32), slots.row) > 0
    inside = (indices >= 0) & (indices < tf.cast(length, indices.dtype))
    wrong = counts & ~inside & tf.not_equal(indices, -1)
    sources = require_none(
        tf.where(inside, tf.gather(splits, slots.row) + tf.cast(indices, tf.int32), total),
        wrong,
        "`indices` must count the steps of their own row from 0, or be -1 for zeros. "
        "Received: row {} has the index {} for its {} steps",
        *(slots.row, indices, length),
    )
    return sources, wrong


@one_call(1, 1, 1)
def nest(x: tf.Tensor, splits: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
    """The steps that are kept, and the splits of the outer and the inner rows."""
    kept, *nested = _nested(checked_splits("x", tf.shape(x)[0], splits), ids)
    return [Packing(kept).pack(x), *nested]


@on_host
def _nested(splits: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
    slots = slots_of(splits, tf.size(ids))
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
    earlier = scatter_sum(
        tf.maximum(ids, 0), before[1:] * tf.cast(kept, tf.int32), tf.size(ids) + 1
    )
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
    lengths = scatter_sum(tf.cast(kept, tf.int32), opened[1:], count + 1)[1:]
    return [checks.after(rises, kept), tf.gather(opened, splits), splits_of(lengths)]
