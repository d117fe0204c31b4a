"""Where each step of a ragged batch lies.

A row is one sequence, and a step is one of its elements. The steps of all rows lie end to end in
the flat values, and a slot is an index into those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import first_of, on_host, running_totals, sizes, take
from tfops._core.op import one_call, shared
from tfops._core.room import extended, has_room, in_jit, is_compiled_whole, longest_of


class Slots(NamedTuple):
    """Where each slot of the flat values lies. Any slots after them form one last, empty row."""

    row: tf.Tensor
    step: tf.Tensor  # the place within the row
    begin: tf.Tensor  # the row's first slot
    length: tf.Tensor  # the row's length

    @property
    def size(self) -> tf.Tensor:
        return tf.size(self.row)


def innermost_splits(x: tf.RaggedTensor) -> tf.Tensor:
    return x.nested_row_splits[-1]


def over_rows(body: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `body(values, splits, *weights, **options)` into a function of a ragged batch `x`.

    The body gets the flat values and the checked splits of the innermost rows.
    """

    @one_call(1, 1, 0, 0)
    def checked(x: tf.Tensor, splits: tf.Tensor, *weights: tf.Tensor, **options: Any) -> Any:
        return body(x, checked_splits("x", tf.shape(x)[0], splits), *weights, **options)

    return lambda x, *rest, **options: checked(x.flat_values, innermost_splits(x), *rest, **options)


def checked_splits(name: str, total: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """`splits` as int32, once they are known to divide `total` flat values into rows."""
    mode.warn_if_compiled()
    if not has_room():
        return _checked(splits, total, name=name)
    if longest_of(splits):  # they were checked before they got their room
        return tf.cast(splits, tf.int32)
    return _checked(splits, tf.minimum(total, tf.cast(splits[-1], tf.int32)), name=name)


@shared
@on_host
def _checked(splits: tf.Tensor, total: tf.Tensor, *, name: str) -> tf.Tensor:
    return tf.cast(checks.row_splits(name, splits, total), tf.int32)


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.pad(lengths, [[1, 0]]))


def splits_by(ids: tf.Tensor, order: tf.Tensor, count: Any) -> tf.Tensor:
    """The splits of `count` rows, once `order` has sorted the items by their row `ids`."""
    return tf.pad(running_totals(tf.ones_like(ids), tf.gather(ids, order), count), [[1, 0]])


def any_in_row(counts: tf.Tensor, slots: Slots) -> tf.Tensor:
    """For each slot, whether any of the integer `counts` of its row is above 0."""
    before = splits_of(counts)
    return tf.gather(before, slots.begin + slots.length) > tf.gather(before, slots.begin)


@on_host
def row_of(splits: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """The row of each of `size` slots, which must be at least what the rows hold.

    Inside a caller's own XLA function `size` must be a constant, so take it from a shape or a
    `reduce_sum`: XLA can't evaluate a `cumsum` while it compiles.
    """
    if mode.current().cpu_only:  # each row gets a run of numbers whose high bits are the row
        starts = tf.range(tf.size(splits, tf.int64)) * 2**32
        lengths = tf.cast(lengths_of(tf.concat([splits, [size]], 0)), tf.int64)
        return tf.cast(tf.bitwise.right_shift(runs(starts, lengths, size), 32), tf.int32)
    ends = splits[1:]
    return running_totals(tf.ones_like(ends), ends, size)


@on_host
def runs(starts: tf.Tensor, lengths: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each row, the `lengths` integers from its `starts` up. There are `size` in all."""
    if mode.current().cpu_only:  # this op is ten times faster, but XLA and LiteRT lack it
        one = tf.ones([], starts.dtype)
        return tf.raw_ops.RaggedRange(starts=starts, limits=starts + lengths, deltas=one)[1]
    firsts = splits_of(lengths)[:-1]
    jumps = lengths_of(tf.pad(starts - firsts, [[1, 0]]))
    return tf.range(size) + running_totals(jumps, firsts, size)


@shared
@on_host
def slots_of(splits: tf.Tensor, size: tf.Tensor) -> Slots:
    row = row_of(splits, size)
    begin = tf.gather(splits, row)
    return Slots(row, tf.range(size) - begin, begin, take(lengths_of(splits), row))


def with_innermost(
    x: tf.RaggedTensor, values: tf.Tensor, splits: tf.Tensor | None
) -> tf.RaggedTensor | tf.Tensor:
    """Replace the innermost rows of `x`. With no `splits`, each becomes one of the `values`."""
    if x.ragged_rank > 1:
        return x.with_values(with_innermost(x.values, values, splits))
    if splits is None:
        values.set_shape([x.shape[0], *values.shape[1:]])
        return values
    splits = on_host(tf.cast)(splits, x.row_splits.dtype)
    splits.set_shape(x.row_splits.shape)
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


@on_host
def outer_rows(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """The outer levels of nested rows, with the end of each innermost row as its value."""
    return with_innermost(x, innermost_splits(x)[1:], None)


def as_matrix(x: tf.Tensor) -> tf.Tensor:
    """Flat values with one axis of features."""
    return x if x.shape.rank == 2 else tf.reshape(x, [tf.shape(x)[0], x.shape[1:].num_elements()])


def with_features(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undo `as_matrix(like)` on the last axis of `x`."""
    return x if like.shape.rank == 2 else tf.reshape(x, [*sizes(x)[:-1], *like.shape[1:]])


def same_outer_rows(name: str, x: tf.RaggedTensor, like: tf.RaggedTensor) -> tf.RaggedTensor:
    """Return `x` once it is known to have as many innermost rows as `like`, nested alike."""
    if x.ragged_rank != like.ragged_rank:
        raise ValueError(
            f"`{name}` must be nested as `x` is. "
            f"Received: shape {x.shape}, where `x` has {like.shape}"
        )
    if x.ragged_rank > 1:
        ends = checks.same_steps(name, outer_rows(x), outer_rows(like), "the outer rows of `x`")
        splits = checks.after(ends.flat_values, innermost_splits(x))
        if has_room():
            splits = extended(splits, tf.size(innermost_splits(like)))
        return with_innermost(x, x.flat_values, splits)
    message = f"`{name}` must have as many rows as `x`. Received: {{}}, where `x` has {{}}"
    found, wanted = (tf.size(y.row_splits) - 1 for y in (x, like))
    return with_innermost(x, x.values, checks.same_sizes(x.row_splits, found, wanted, message))


# Checks on the values of each row, whose errors name the first row at fault.


@on_host
def require_none(
    result: tf.Tensor, wrong: tf.Tensor, message: str, *details: tf.Tensor
) -> tf.Tensor:
    """Raise for the first `wrong` entry, with its entry of each of `details`."""
    first = first_of(wrong)
    fine = tf.equal(first, tf.size(wrong))
    return checks.require(result, fine, message, *(take(x, first) for x in details))


def require_rows(
    result: tf.Tensor, wrong: tf.Tensor, message: str, *details: tf.Tensor
) -> tf.Tensor:
    """`require_none` with one flag for each row. The row's index fills `message`'s first field."""
    return require_none(
        result, wrong, message, on_host(lambda: tf.range(tf.size(wrong)))(), *details
    )


def spoiled_if(wrong: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Make `x` NaN if anything is `wrong`, but only under a caller's XLA, which drops checks."""
    if not (is_compiled_whole() and x.dtype.is_floating) or in_jit():
        return x
    return x + tf.cast(tf.where(tf.reduce_any(wrong), math.nan, 0.0), x.dtype)
