"""Adding zeros at the ends of each row, or taking steps off them."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, take
from tfops._core.op import one_call
from tfops._core.packing import pick
from tfops._core.room import carry_longest, has_room, ragged_op
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    lengths_of,
    slots_of,
    splits_of,
    with_innermost,
)
from tfops.raw._windows import MAX_REACH, with_gain


@ragged_op
def sequence_pad(x: tf.RaggedTensor, padding: int | tuple[int, int] = 1) -> tf.RaggedTensor:
    """Keras's `ZeroPadding1D` on each innermost row alone, an empty row included.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        padding: The number of zeros at each end, or the pair `(before, after)`.

    Returns:
        `[rows, (before + steps + after), ...]`.

    >>> tfops.raw.sequence_pad(tf.ragged.constant([[1, 2], []]), (1, 2)).to_list()
    [[0, 1, 2, 0, 0], [0, 0, 0]]
    """
    return with_ends(checks.ragged("x", x), Ends(*check_ends("padding", padding)))


@dataclasses.dataclass(frozen=True)
class Ends:
    """How many steps each end of a row gains. A negative number takes steps off."""

    before: int
    after: int

    @property
    def keeps_lengths(self) -> bool:
        return self.before == self.after == 0

    def output_length(self, length: Any) -> Any:
        """For an int or a tensor of lengths."""
        return (tf.maximum if tf.is_tensor(length) else max)(length + (self.before + self.after), 0)


def check_ends(name: str, value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"`{name}` must be an integer or a pair. Received: {name}={value!r}")
    return checks.integer(name, pair[0], 0, MAX_REACH), checks.integer(name, pair[1], 0, MAX_REACH)


@ragged_op
def with_ends(x: tf.RaggedTensor, ends: Ends) -> tf.RaggedTensor:
    if ends.keeps_lengths:
        return x
    # Inner rows that are filler must stay empty.
    rows = x.nested_row_splits[-2][-1] if x.ragged_rank > 1 else tf.size(x.row_splits) - 1
    y = with_innermost(x, *_moved(x.flat_values, innermost_splits(x), rows, ends=ends))
    carry_longest(innermost_splits(x), innermost_splits(y), ends.output_length)
    return y


@one_call(1, 1, 0)
def _moved(x: tf.Tensor, splits: tf.Tensor, rows: tf.Tensor, *, ends: Ends) -> Any:
    total = tf.shape(x)[0]
    sources, splits = _sources(checked_splits("x", total, splits), total, rows, ends)
    return pick(x, sources), splits


@on_host
def _sources(splits: tf.Tensor, total: tf.Tensor, rows: tf.Tensor, ends: Ends) -> list[tf.Tensor]:
    """The step that each new slot reads, or `total` for a zero, and the new splits."""
    old, most = with_gain(lengths_of(splits), total, ends.output_length(0))
    new = tf.where(tf.range(tf.size(old)) < tf.cast(rows, tf.int32), ends.output_length(old), 0)
    slots = slots_of(splits_of(new), most if has_room() else tf.reduce_sum(new))
    step = slots.step - ends.before
    inside = (step >= 0) & (step < take(old, slots.row))
    return [tf.where(inside, tf.gather(splits, slots.row) + step, total), splits_of(new)]
