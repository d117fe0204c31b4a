"""Moving between a padded batch and its real steps."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import (
    beside,
    on_host,
    resized,
    scatter_sum,
    sizes,
    sum_or_drop,
    take,
    widened,
)
from tfops._core.mode import warn_if_compiled
from tfops._core.op import Op, one_call
from tfops._core.room import (
    OPEN,
    carry_longest,
    closed,
    has_room,
    length_bound,
    opened,
    set_longest,
    where_real,
    zeroed,
)
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    lengths_of,
    splits_of,
    with_innermost,
)


def as_rows(x: tf.Tensor | tf.RaggedTensor) -> tf.RaggedTensor:
    """View `[rows, steps, ...]` as ragged rows of equal length."""
    if isinstance(x, tf.RaggedTensor):
        return x
    rows, steps = checks.padded_size("inputs", x)
    values = beside(x, tf.reshape)(x, [on_host(operator.mul)(rows, steps), *sizes(x)[2:]])
    splits = _multiples(rows, steps)
    if has_room():
        set_longest(splits, lambda _: steps)
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


@on_host
def _multiples(rows: Any, steps: Any) -> Any:
    if tf.executing_eagerly():
        return tf.constant(np.arange(rows + 1) * steps, tf.int32)
    return tf.range(rows + 1) * steps


def as_padded(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undo `as_rows`: give flat `values` the rows and steps of `like`."""
    return beside(values, tf.reshape)(values, [*sizes(like)[:2], *sizes(values)[1:]])


def padding_mask(
    x: tf.RaggedTensor,
    length: int | None = None,
    least: int = 0,
    name: str = "inputs",
    longest: tf.Tensor | None = None,
) -> tf.Tensor:
    """Where the innermost rows of `x` lie, once padded to `length`, the longest or `least`.

    With room, the longest is a bound that comes from shapes, unless it is given.
    """
    total = tf.shape(opened(x).flat_values)[0]
    splits = checked_splits(name, total, innermost_splits(x))
    if has_room() and length is None and longest is None:
        longest = length_bound(innermost_splits(x), total)
    return _padding_mask(name, splits, length, least, longest)


@on_host
def _padding_mask(
    name: str, splits: tf.Tensor, length: int | None, least: int, longest: tf.Tensor | None
) -> tf.Tensor:
    lengths = lengths_of(splits)
    width = tf.reduce_max(tf.concat([lengths, [least]], 0))
    if length is not None:
        message = f"A row must have at most `length={length}` steps. Received: one of {{}}"
        lengths = checks.require(lengths, width <= length, message, width)
        width = tf.constant(length)
    elif longest is not None:
        message = "Under `tfops.jit`, a row must fit its padding of {} steps. Received: one of {}"
        longest = tf.maximum(longest, least)
        lengths, width = checks.require(lengths, width <= longest, message, longest, width), longest
    _, width = checks.batch_size(name, tf.size(lengths), width)
    return tf.ensure_shape(tf.range(width) < lengths[:, None], [lengths.shape[0], length])


def front_mask(x: tf.Tensor, mask: tf.Tensor | None, new_length: Callable[[Any], Any]) -> tf.Tensor:
    """The mask of padded `x` once each row has `new_length(length)` steps, at its front."""
    rows, steps = checks.padded_size("inputs", x)
    shape = [x.shape[0], None if x.shape[1] is None else new_length(x.shape[1])]

    @on_host
    def places() -> tf.Tensor:
        real = tf.ones([rows, steps], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        lengths = new_length(tf.reduce_sum(tf.cast(real, tf.int32), 1))
        return tf.ensure_shape(tf.range(new_length(steps)) < lengths[:, None], shape)

    return places()


def pad_rows(values: tf.Tensor, mask: tf.Tensor, fill: Any = None) -> tf.Tensor:
    """Put the flat `values` where `mask` is true, and `fill`, or zeros, elsewhere."""
    return as_padded(packing_for(mask).unpack(values, fill), mask)


def packing_for(mask: tf.Tensor) -> "Packing":
    return _PackingWithRoom(mask) if has_room() else Packing(mask)


class Packing:
    """Drops the flat steps where `mask` is false, and puts results back in their places.

    Each direction is a gather, and is the other's gradient.
    """

    def __init__(self, mask: tf.Tensor) -> None:
        warn_if_compiled()
        self._kept_before, *self._layout = _layout(_flat(mask))

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        return _packed(values, *self._layout)

    def unpack(self, values: tf.Tensor, fill: Any = None) -> tf.Tensor:
        """Masked steps get `fill`, or zeros."""
        filler = beside(values, tf.constant)(fill, values.dtype) if fill else None
        return _unpacked(values, *self._layout, *([] if filler is None else [filler]))

    def pack_rows(self, x: tf.RaggedTensor) -> tf.RaggedTensor:
        splits = on_host(tf.gather)(self._kept_before, innermost_splits(x))
        rows = with_innermost(x, self.pack(x.flat_values), splits)
        carry_longest(innermost_splits(x), innermost_splits(rows), None)
        return closed(rows)


class _PackingWithRoom(Packing):
    """A `Packing` that keeps every slot: filler follows the real steps."""

    def __init__(self, mask: tf.Tensor) -> None:
        self._mask = mask = _flat(mask)
        self._kept_before = splits_of(tf.cast(mask, tf.int32))
        steps = tf.range(tf.size(mask))
        before, count = self._kept_before[:-1], self._kept_before[-1]
        places = tf.where(mask, before, count + steps - before)
        self._layout = [tf.math.unsorted_segment_sum(steps, places, tf.size(mask)), places]

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        return super().pack(zeroed(values, self._mask))

    def unpack(self, values: tf.Tensor, fill: Any = None) -> tf.Tensor:
        """`values` may have any amount of filler."""
        with tf.name_scope(OPEN):
            values = resized(values, tf.size(self._mask))
        return where_real(self._mask, super().unpack(values), fill)


@on_host
def _flat(mask: tf.Tensor) -> tf.Tensor:
    if mask.shape.rank != 2:
        return mask
    return tf.reshape(mask, [math.prod(checks.padded_size("inputs", mask))])


@one_call(1)
@on_host
def _layout(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Three index vectors for packing.

    They are the number of kept steps before each step, the source of each packed step, and the
    packed place of each step.
    """
    kept = tf.cast(mask, tf.int32)
    kept_before, count = splits_of(kept), tf.reduce_sum(kept)
    places = tf.where(mask, kept_before[:-1], count)
    sources = sum_or_drop(tf.range(tf.size(mask)), places, count)
    return kept_before, sources, places


def _pack(x: tf.Tensor, sources: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, sources)


def _unpack(x: tf.Tensor, sources: tf.Tensor, places: tf.Tensor, *filler: tf.Tensor) -> tf.Tensor:
    return take(x, places, *filler)


@one_call(1, 1, 1)
def _packed(x: tf.Tensor, *layout: tf.Tensor) -> tf.Tensor:
    if not x.dtype.is_floating:
        return on_host(_pack)(x, *layout)
    return Op(_pack, lambda g, _, *layout: _unpack(g, *layout))(x, layout=layout)


@one_call(1, 1, 1, 0)
def _unpacked(x: tf.Tensor, *layout: tf.Tensor) -> tf.Tensor:
    if not x.dtype.is_floating:
        return on_host(_unpack)(x, *layout)
    return Op(_unpack, lambda g, _, *layout: _pack(g, *layout))(x, layout=layout)


def pick(x: tf.Tensor, sources: tf.Tensor, in_range: bool = False) -> tf.Tensor:
    """`take` for steps of any dtype, with a gradient that is summed in full precision.

    `in_range` says that no index reads the zeros, which saves a copy of `x`.
    """
    gather = tf.gather if in_range else take
    if not x.dtype.is_floating:
        return on_host(gather)(x, sources)
    return Op(gather, _put_back)(x, layout=(sources,))


def _put_back(g: tf.Tensor, x: tf.Tensor, sources: tf.Tensor) -> tf.Tensor:
    return tf.cast(scatter_sum(widened(g), sources, tf.shape(x)[0] + 1)[:-1], x.dtype)
