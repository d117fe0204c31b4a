"""Sums and maxima over rows, and over other segments, by the op that suits where they will run.

Long segments are taken in pieces, in several rounds. That keeps a sum from drifting. It also keeps
the memory linear in ONNX, where tf2onnx pads every segment to the longest.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import (
    ascending,
    ceil_div,
    on_host,
    pad_to,
    scatter_sum,
    sizes,
    sum_or_drop,
    take,
    with_shape,
    without_filler,
)
from tfops._core.op import shared
from tfops._core.rows import lengths_of, row_of, runs, splits_by

PIECE = 64
Rounds = list[tuple[tf.Tensor, tf.Tensor]]


@shared
def row_sums(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """The sum of each row of the flat values `x`."""
    if mode.current().allows_sorted_segments:
        return _sorted_sums([x], lengths_of(splits))[0]
    return _in_rounds(*_with_rounds(x, splits))


def _sorted_sums(xs: list[tf.Tensor], lengths: tf.Tensor) -> list[tf.Tensor]:
    """Add up pieces of each row until it has one left.

    LiteRT's sorted sum can't skip an id, so an empty row has no piece.
    """

    def one_round(xs: list[tf.Tensor], lengths: tf.Tensor) -> Any:
        pieces = ceil_div(lengths, PIECE)
        ids = runs(tf.cumsum(pieces, exclusive=True) * PIECE, lengths, tf.shape(xs[0])[0]) // PIECE
        return [tf.math.segment_sum(tf.reshape(x, sizes(x)), ids) for x in xs], pieces

    any_length = [tf.TensorShape([None, *x.shape[1:]]) for x in xs], tf.TensorShape([None])
    xs, ones = tf.while_loop(
        lambda _, n: tf.reduce_any(n > 1),
        one_round,
        (xs, lengths),
        any_length,
        maximum_iterations=5,
    )
    places = tf.where(ones > 0, tf.cumsum(ones, exclusive=True), tf.shape(xs[0])[0])
    return [take(x, places) for x in xs]


def _in_rounds(x: tf.Tensor, rounds: Rounds) -> tf.Tensor:
    return functools.reduce(lambda x, segments: scatter_sum(x, *segments), rounds, x)


def _with_rounds(x: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, Rounds]:
    """ONNX's segments fail on a batch with no steps, so its first row then gets one of zeros."""
    if mode.current().convertible:
        paddings, splits = _one_step_at_least(tf.shape(x)[0], splits, x.shape.rank)
        x = with_shape(tf.pad(x, paddings), [None, *x.shape[1:]])  # which copies only if it pads
    return x, _rounds(splits, tf.shape(x)[0])


@on_host
def _one_step_at_least(size: tf.Tensor, splits: tf.Tensor, rank: int) -> list[tf.Tensor]:
    lacking = tf.cast(tf.equal(size, 0) & (tf.size(splits) > 1), tf.int32)
    return [
        lacking * np.eye(1, 2 * rank, 1, dtype="int32").reshape(rank, 2),
        tf.pad(splits[1:] + lacking, [[1, 0]]),
    ]


@on_host
def _rounds(splits: tf.Tensor, size: tf.Tensor) -> Rounds:
    """Each round's segment ids and their number, which depends on shapes alone.

    A piece is what a row has in one chunk. With chunks of 4, the rows [0, 6) and [6, 9) have the
    pieces [0, 4) [4, 6) and [6, 8) [8, 9): the piece of a step is its chunk plus its row.
    """
    rows, rounds, row = tf.size(splits) - 1, [], row_of(splits, size)
    for _ in range(2):
        pieces = tf.range(size) // PIECE + row
        splits, size = splits // PIECE + tf.range(rows + 1), size // PIECE + rows
        row = tf.cumsum(scatter_sum(tf.ones([rows], tf.int32), splits[1:], size + 1))[:-1]
        rounds.append((pieces, size))
    return [*rounds, (row, rows)]


def row_maxima(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """For the matrix `x`, in which `row` gives each step's row.

    It may skip NaN, and an empty row gets any value.
    """
    rows, now = tf.size(splits) - 1, mode.current()
    if now.cpu_only:  # LiteRT has no sorted maximum
        return pad_to(tf.math.segment_max(x, row), rows)
    if not now.convertible:
        return tf.math.unsorted_segment_max(x, without_filler(row, rows), rows)
    x, rounds = _with_rounds(x, splits)
    for segments in rounds:
        x = tf.math.unsorted_segment_max(x, *segments)
    # An empty row now has the lowest number, which would ruin the range of a quantised tensor.
    # LiteRT keeps a chain of segment ops in floats, so one more of them drops it.
    return tf.math.unsorted_segment_sum(x, *_unless_empty(splits))[:rows]


@on_host
def _unless_empty(splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A negative id is dropped. In ONNX it counts from the end, so there are spare segments."""
    own = tf.range(rows := tf.size(splits) - 1)
    return tf.where(lengths_of(splits) > 0, own, -1 - own), 2 * rows


class Segments(NamedTuple):
    """Item `i` belongs to the segment `ids[i]`. The id `count` is for items that have none.

    `order` lists the items by their ids, and no segment has more than `longest`.
    """

    ids: tf.Tensor
    order: tf.Tensor
    count: tf.Tensor
    longest: tf.Tensor

    def sums(self, x: tf.Tensor, *weights: tf.Tensor | None) -> list[tf.Tensor]:
        """For each of `weights`, which is `[items]` or None for ones: `[count, features]`."""
        if not mode.current().allows_sorted_segments:
            return [_unsorted_sums(x if w is None else w[:, None] * x, *self) for w in weights]
        splits = splits_by(self.ids, self.order, self.count)
        x = tf.gather(x, order := self.order[: splits[-1]])
        terms = [x if w is None else tf.gather(w, order)[:, None] * x for w in weights]
        return _sorted_sums(terms, lengths_of(splits))


def convertible_sums(
    x: tf.Tensor, ids: tf.Tensor, count: tf.Tensor, longest: tf.Tensor
) -> tf.Tensor:
    """`scatter_sum`, in pieces if a segment is long and that costs no wait for a GPU."""
    if not mode.current().allows_branches:
        return scatter_sum(x, ids, count)
    return _unsorted_sums(x, ids, None, count, longest)


def _unsorted_sums(
    x: tf.Tensor, ids: tf.Tensor, order: tf.Tensor | None, count: tf.Tensor, longest: tf.Tensor
) -> tf.Tensor:
    """`Segments.sums` with `x` left where it lies. With no `order`, it finds one if it must."""

    @on_host
    def rounds() -> Rounds:
        by_id, size = ascending(ids) if order is None else order, tf.size(ids)
        (pieces, number), *later = _rounds(splits_by(ids, by_id, count + 1), size)
        return [(tf.gather(pieces, scatter_sum(tf.range(size), by_id, size)), number), *later]

    def in_pieces() -> tf.Tensor:
        return _in_rounds(x, rounds())[:-1]

    now = mode.current()
    # OpenVINO 2026.5 can read unset memory after such a branch, unless it is inside a loop.
    if not now.allows_branches or (now.convertible and order is not None):
        return in_pieces()
    short = longest <= (PIECE if now.convertible else 8 * PIECE)
    return with_shape(
        tf.cond(short, lambda: sum_or_drop(x, ids, count), in_pieces), [None, x.shape[1]]
    )
