"""k-max pooling (Kalchbrenner et al., arXiv:1404.2188): choosing slots, then reading them."""

import enum
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import ceil_div, is_finite, on_host, shortcut, take, widened, with_filler
from tfops._core.op import Op
from tfops._core.room import length_bound, ragged_op
from tfops._core.rows import (
    as_matrix,
    lengths_of,
    over_rows,
    row_of,
    slots_of,
    splits_of,
    with_features,
    with_innermost,
)

MAX_K = 2**16
LEAST_TILE = 3  # the fewest steps in a tile; smaller tiles cost more than they save
# Padding may take this many times the size of the input and the output. Beyond that, sorting is
# faster.
MOST_PADDING = 16


@ragged_op
def sequence_top_k(
    x: tf.RaggedTensor, k: int, *, pad_value: float = 0.0
) -> tf.Tensor | tf.RaggedTensor:
    """For each feature, keep the `k` largest values of each innermost row, in their own order.

    This is the k-max pooling of Kalchbrenner et al. (arXiv:1404.2188). The earlier of equals wins,
    and a NaN counts as infinity.

    Args:
        x: `[rows, (steps), features...]`, or nested rows.
        k: How many values to keep.
        pad_value: What follows the values of a row with fewer than `k` steps.

    Returns:
        `[rows, k, features...]`.

    >>> x = tf.ragged.constant([[[2.0], [1.0], [3.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_top_k(x, 2).numpy().tolist()
    [[[2.0], [3.0]], [[5.0], [0.0]]]
    """
    x = checks.ragged_batch("x", x)
    k, pad_value = checks.integer("k", k, 1, MAX_K), checks.number("pad_value", pad_value)
    return with_innermost(x, top_k(x, k=k, pad_value=repr(pad_value)), None)


class Design(enum.Enum):
    TILES = "search the tiles with the largest maxima, since a CPU's `top_k` is slow on long rows"
    SORTED = "sort all the steps, since that work doesn't depend on the lengths"
    PADDED = "pad the rows to the length that they came with"
    BY_LENGTHS = "pad the rows, or sort them if they are very uneven"


def design() -> Design:
    now = mode.current()
    if now.cpu_only:
        return Design.TILES
    if now.room:  # `tfops.jit` would compile again for a longer row
        return Design.SORTED if now.jit else Design.PADDED
    return Design.SORTED if now.host_launches_ops else Design.BY_LENGTHS


@over_rows
def top_k(x: tf.Tensor, splits: tf.Tensor, *, k: int, pad_value: str) -> tf.Tensor:
    values = as_matrix(x)
    how = design()
    cells = _cells(tf.stop_gradient(values), splits, k, how)
    picked = Op(_pick, _put_back)(values, layout=(cells,), pad_value=float(pad_value), how=how)
    return with_features(picked, x)


def _cells(x: tf.Tensor, splits: tf.Tensor, k: int, how: Design) -> tf.Tensor:
    """`[rows, k, features]`: the chosen entries of the flattened `x`, or of a step after it."""
    x = widened(x)
    infinity = tf.constant(math.inf, x.dtype)
    if how is not Design.TILES:  # XLA and a GPU sort -0.0 below 0.0
        x = tf.where(tf.equal(x, 0), tf.zeros([], x.dtype), x)
    # Rank NaN as infinity, so that it is chosen and appears in the output.
    keys = shortcut(is_finite(x), lambda: x, lambda: tf.where(tf.equal(x, x), x, infinity))
    slots = (_by_tiles if how is Design.TILES else _largest)(keys, splits, k, _longest(splits), how)
    return tf.transpose(_cells_of(slots, splits, keys), [0, 2, 1])


def _cells_of(slots: tf.Tensor, splits: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Turn `[rows, features, n]` slots into indices into the flattened `x`.

    A short row's last choices lie past its end. They are sent to the step after the last.
    """
    total, features = tf.cast(tf.shape(x)[0], slots.dtype), x.shape[1]
    ends = tf.cast(splits[1:, None, None], slots.dtype)
    slots = tf.maximum(slots, tf.cast(slots >= ends, slots.dtype) * total)
    each = np.arange(features, dtype="int64")[:, None]
    return tf.cast(tf.minimum(slots, total), tf.int64) * features + each


def _by_tiles(
    keys: tf.Tensor, splits: tf.Tensor, k: int, longest: tf.Tensor, how: Design
) -> tf.Tensor:
    """`_largest`, since a row's `k` largest keys lie in the `k` tiles with the largest maxima."""
    size, tiles, members = _tiles(splits, tf.shape(keys)[0], k, longest)
    extended, features = with_filler(keys, -math.inf), keys.shape[1]
    maxima = tf.reduce_max(tf.gather(extended, members), 0)
    best = _largest(maxima, tiles, k, ceil_div(longest, size), how)
    starts = splits[:-1, None, None] + (best - tiles[:-1, None, None]) * size
    steps = tf.range(size)  # here, since XLA can't work out a size inside a `cond`

    def within_tiles() -> tf.Tensor:
        slots, size = tf.reshape(starts, [-1, 1]) + steps, tf.size(steps)
        cells = _cells_of(tf.reshape(slots, [-1, features, k * size]), splits, keys)
        values = tf.gather(tf.reshape(extended, [-1]), cells)
        places = _ascending(tf.math.top_k(values, k).indices)
        firsts = tf.range(tf.size(starts) // k)[:, None] * (k * size)
        return tf.gather(tf.reshape(slots, [-1]), firsts + tf.reshape(places, [-1, k]))

    slots = tf.cond(size > 1, within_tiles, lambda: tf.reshape(starts, [-1, k]))
    return tf.reshape(slots, [-1, features, k])


def _tiles(
    splits: tf.Tensor, total: tf.Tensor, k: int, longest: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """The steps in a tile, the rows' splits in tiles, and `[steps in a tile, tiles]` slots."""
    rows = tf.size(splits) - 1
    # A row costs `longest / size` for choosing its tiles, and about `2 * k * size` for searching
    # them, so the square root is best. One very long row counts only as six average ones.
    longest = tf.minimum(longest, 6 * (total // tf.maximum(rows, 1)))
    size = tf.cast(tf.sqrt(tf.cast(longest, tf.float32) / (2 * k)), tf.int32)
    size = tf.where(size >= LEAST_TILE, size, 1)
    tiles = splits_of(ceil_div(lengths_of(splits), size))
    slots = slots_of(tiles, (total + rows * (size - 1)) // size)
    members = tf.gather(splits, slots.row) + slots.step * size + tf.range(size)[:, None]
    return size, tiles, tf.where(members < take(splits[1:], slots.row), members, total)


def _largest(
    keys: tf.Tensor, splits: tf.Tensor, k: int, longest: tf.Tensor, how: Design
) -> tf.Tensor:
    """`[rows, features, k]`: the slots of each row's largest keys, in their order."""
    total = tf.shape(keys)[0]
    # -inf would ruin the range of a graph that is quantised.
    lowest = -math.inf if how is Design.TILES else tf.reduce_min(keys)
    if how is Design.PADDED:
        slots = _by_padding(keys, splits, k, tf.maximum(length_bound(splits, total), k), lowest)
    elif how is Design.SORTED:
        # A GPU would copy int32 indices that it has found to the host, to do arithmetic on them.
        slots = _by_sorting(keys, splits, k, tf.int64)
    else:
        width, lopsided = _width(splits, total, k, longest)
        slots = tf.cond(
            lopsided,
            lambda: _by_sorting(keys, splits, k, tf.int32),
            lambda: _by_padding(keys, splits, k, width, lowest),
        )
    return _ascending(tf.reshape(slots, [-1, keys.shape[1], k]))


def _ascending(ids: tf.Tensor) -> tf.Tensor:
    return -tf.math.top_k(-ids, ids.shape[-1]).values


@on_host
def _longest(splits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.pad(lengths_of(splits), [[0, 1]]))


@on_host
def _width(
    splits: tf.Tensor, total: tf.Tensor, k: int, longest: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    width = tf.maximum(longest, k)
    rows, wide, steps = (tf.cast(n, tf.float32) for n in (tf.size(splits) - 1, width, total))
    return width, rows * wide > MOST_PADDING * (steps + rows * k)


def _by_padding(
    keys: tf.Tensor, splits: tf.Tensor, k: int, width: tf.Tensor, lowest: Any
) -> tf.Tensor:
    """`top_k` is stable, so a real -inf comes before the padding."""
    padded = take(keys, _first_slots(splits, width, tf.shape(keys)[0]), lowest)
    steps = tf.math.top_k(tf.transpose(padded, [0, 2, 1]), k, sorted=True).indices
    return splits[:-1, None, None] + steps


def _by_sorting(keys: tf.Tensor, splits: tf.Tensor, k: int, index: tf.DType) -> tf.Tensor:
    """Sort each feature by value, then by row. A row's own slots then hold its steps by rank."""
    total = tf.shape(keys)[0]
    by_value = tf.cast(tf.math.top_k(tf.transpose(keys), total).indices, index)
    rows = tf.gather(tf.cast(row_of(splits, total), index), by_value)
    ranked = tf.gather(by_value, tf.math.top_k(-rows, total).indices, batch_dims=1)
    slots = take(tf.transpose(ranked), _first_slots(splits, k, total), tf.cast(total, index))
    return tf.transpose(slots, [0, 2, 1])


@on_host
def _first_slots(splits: tf.Tensor, count: tf.Tensor | int, total: tf.Tensor) -> tf.Tensor:
    """`[rows, count]`, with `total` after the end of a row."""
    slots = splits[:-1, None] + tf.range(count)
    return tf.where(slots < splits[1:, None], slots, total)


def _pick(x: tf.Tensor, cells: tf.Tensor, *, pad_value: float, how: Design) -> tf.Tensor:
    return tf.gather(tf.reshape(with_filler(x, pad_value), [-1]), cells)


def _put_back(
    g: tf.Tensor, x: tf.Tensor, cells: tf.Tensor, *, how: Design, **_: float
) -> tf.Tensor:
    steps, cells, g = tf.shape(x)[0], tf.reshape(cells, [-1]), tf.reshape(g, [-1])
    size = on_host(lambda: tf.cast(steps + 1, tf.int64) * x.shape[1])()
    if how is Design.SORTED:  # on a GPU, determinism would move a scatter to the host
        placed = tf.math.unsorted_segment_sum(g, cells, size)
    else:
        placed = tf.scatter_nd(cells[:, None], g, size[None])
    return tf.reshape(placed, [-1, x.shape[1]])[:-1]
