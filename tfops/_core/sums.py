"""Sums of many terms that don't drift, and the maxima, means and biases that go with them.

Added one by one, a million float32 terms can be 1% off. So no running sum here takes more than a
few hundred: the terms are added in chunks, then the chunks in chunks, then what is left.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import first_of, on_host, scatter_sum, sizes, widened, without_filler
from tfops._core.op import Op, one_call, shared
from tfops._core.room import closed, opened
from tfops._core.rows import lengths_of, row_of, splits_of

CHUNK = 256
ROUNDS = 2
Weights = tuple[tf.Tensor | None, ...]


@one_call(1)
@shared
def total(x: tf.Tensor) -> tf.Tensor:
    """The sum over the first axis, in float32 for half precision."""
    (count, *shape), sums = sizes(x), []
    # Flat, since TensorFlow copies a slice of a matrix unless each of its rows is aligned.
    x, width = tf.reshape(widened(x), [-1]), math.prod(shape)
    for _ in range(ROUNDS):
        count //= CHUNK
        parts, chunks = _in_chunks(count, width)
        x, rest = tf.split(x, parts, num=2)
        sums.append(rest)
        x = tf.reduce_sum(tf.reshape(x, chunks), 0)
    return tf.reduce_sum(tf.reshape(tf.concat([x, *sums], 0), [-1, *shape]), 0)


@on_host
def _in_chunks(count: Any, width: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The sizes of `count` whole chunks and of the rest, and the shape of those chunks."""
    columns = tf.cast(count, tf.int64) * tf.cast(width, tf.int64)
    return tf.stack([CHUNK * columns, -1]), tf.stack([CHUNK, columns])


def outer_total(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`x' y`, without drift.

    TensorFlow's product of two matrices already sums in chunks, but its product with a vector
    doesn't.
    """
    if 1 not in (x.shape[1], y.shape[1]):
        return tf.matmul(x, y, transpose_a=True)
    return tf.reshape(tf.cast(total(widened(x) * widened(y)), x.dtype), [sizes(x)[1], -1])


@shared
def row_sums(x: tf.Tensor, splits: tf.Tensor, *, rounds: int = ROUNDS) -> tf.Tensor:
    """The sum of each row of the flat values `x`. To add up counts, `rounds=1` is enough."""
    for ids, count in _rounds(splits, tf.shape(x)[0], rounds):
        x = scatter_sum(x, ids, count)
    return x


def unsorted_row_sums(x: tf.Tensor, places: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """`row_sums` of `x` as if each step had been moved to its entry of `places`."""
    (pieces, size), *later = _rounds(splits, tf.shape(x)[0], ROUNDS)
    for ids, count in [(on_host(tf.gather)(pieces, places), size), *later]:
        x = scatter_sum(x, ids, count)
    return x


@on_host
def _rounds(splits: tf.Tensor, size: tf.Tensor, times: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Each round's segment ids and their number.

    A piece is what a row has in one chunk. With chunks of 4, the rows [0, 6) and [6, 9) have the
    pieces [0, 4) [4, 6) and [6, 8) [8, 9): the piece of a step is its chunk plus its row.
    """
    rows, rounds = tf.size(splits) - 1, []
    for _ in range(times):
        pieces = tf.range(size) // CHUNK + row_of(splits, size)
        splits, size = splits // CHUNK + tf.range(rows + 1), size // CHUNK + rows
        rounds.append((pieces, size))
    return [*rounds, (row_of(splits, size), rows)]


def few_sums(x: tf.Tensor, ids: tf.Tensor, count: int, chunk: int) -> tf.Tensor:
    """Sums over `count` segments, for `ids` of shape `[items, ids]`, `chunk` items at a time."""
    items = tf.shape(x)[0]
    chunks = items // chunk + 1
    cells = on_host(lambda: tf.range(items)[:, None] // chunk * count + ids)()
    sums = tf.math.unsorted_segment_sum(x, cells, chunks * count)
    return total(tf.reshape(sums, [chunks, count, *sizes(x)[2:]]))


# Sums over segments. The op that takes them depends on where the graph runs.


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
        if not mode.current().allows_branches:
            return self._in_chunks(x, weights)
        if mode.current().convertible and len(weights) > 1:
            # OpenVINO 2026.5 gives wrong numbers if one branch gives several of these.
            return [y for w in weights for y in self.sums(x, w)]
        ways = (lambda: self._in_chunks(x, weights), lambda: self._at_once(x, weights))
        return tf.nest.flatten(tf.cond(self.longest > 2 * CHUNK, *ways))

    def _in_chunks(self, x: tf.Tensor, weights: Weights) -> list[tf.Tensor]:
        terms, layout = (x if w is None else w[:, None] * x for w in weights), self._sorted()
        return [unsorted_row_sums(y, *layout)[:-1] for y in terms]

    @on_host
    def _sorted(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Each item's place in `order`, and the splits of the segments there."""
        size = tf.size(self.order)
        lengths = scatter_sum(tf.ones_like(self.ids), self.ids, self.count + 1)
        return scatter_sum(tf.range(size), self.order, size), splits_of(lengths)

    def _at_once(self, x: tf.Tensor, weights: Weights) -> list[tf.Tensor]:
        if not mode.current().cpu_only:
            terms = (x if w is None else w[:, None] * x for w in weights)
            return [scatter_sum(y, self.ids, self.count + 1)[:-1] for y in terms]
        # On a CPU it is faster to sort the items first, but XLA has no sum of sorted segments.
        x, ids = tf.gather(x, self.order), tf.gather(self.ids, self.order)
        terms = (x if w is None else tf.gather(w, self.order)[:, None] * x for w in weights)
        return [_sorted_sum(y, ids, self.count + 1)[:-1] for y in terms]


def _sorted_sum(x: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`scatter_sum` of a matrix, for ascending `ids`."""
    sums = tf.math.segment_sum(x, ids)  # has no rows for segments after the last id
    sums = tf.pad(sums, [[0, count - tf.shape(sums)[0]], [0, 0]])
    sums.set_shape([None, x.shape[1]])
    return sums


# The largest value of each row.


def row_maxima(x: tf.Tensor, splits: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """For the matrix `x`, in which `row` gives each step's row. It may skip NaN.

    An empty row gets any value. TensorFlow's is the lowest number, which would ruin the range of a
    tensor that is quantised, so a graph that may be converted gives such a row a step of zeros.
    """
    rows, now = tf.size(splits) - 1, mode.current()
    if not now.convertible:
        return tf.math.unsorted_segment_max(x, without_filler(row, rows), rows)

    def filled(spare: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.pad(x, [[0, rows + 1], [0, 0]]), _with_fillers(splits, row, spare)

    if not now.allows_branches:
        return tf.math.unsorted_segment_max(*filled(rows), rows + 1)[:-1]
    # Adding the fillers copies `x`, so skip it when no row is empty. OpenVINO 2026.5 gives wrong
    # numbers on some batches if the maximum is inside a branch, or if its size depends on one.
    empty = tf.equal(lengths_of(splits), 0)
    steps, ids = tf.cond(tf.reduce_any(empty), lambda: filled(first_of(empty)), lambda: (x, row))
    steps, ids = tf.reshape(steps, [tf.size(ids), x.shape[1]]), tf.reshape(ids, [-1])
    return tf.math.unsorted_segment_max(steps, ids, rows)


@on_host
def _with_fillers(splits: tf.Tensor, row: tf.Tensor, spare: tf.Tensor) -> tf.Tensor:
    """The row of each step, followed by the rows of the filler steps.

    Each empty row gets one filler. The others go to the row `spare`, which has no real steps.
    """
    empty, rows = tf.equal(lengths_of(splits), 0), tf.size(splits) - 1
    return tf.concat([row, tf.where(empty, tf.range(rows), spare), [spare]], 0)


# Dividing by a count or a long sum, in a way that survives 8-bit quantisation.
#
# LiteRT's converter rounds the inputs of a division to 256 levels, so beside a row of 300 steps the
# length 1 could become 0 or 2. It leaves a division in floats if a `where` chooses between the
# quotient and the dividend. `tests/test_int8.py` fails if that changes.


def over_counts(x: tf.Tensor, counts: tf.Tensor, root: bool = False) -> tf.Tensor:
    """Each row of `x` over its integer count, or over the root of that. A count is at least 1."""
    counts = on_host(lambda: tf.reshape(tf.maximum(counts, 1), [-1] + [1] * (x.shape.rank - 1)))()
    divisors = tf.cast(counts, x.dtype)
    quotients = x / (_power(divisors, 0.5) if root else divisors)
    return tf.where(on_host(tf.equal)(counts, 1), x, quotients)


def reciprocal(x: tf.Tensor) -> tf.Tensor:
    """`1 / x`, for positive `x`."""
    return _power(x, -1)


def _power(x: tf.Tensor, exponent: float) -> tf.Tensor:
    """LiteRT leaves powers in floats too, but rewrites a single one as a division or a root."""
    return tf.pow(tf.pow(x, exponent / 4), 4)


# Adding a bias to every step, with a gradient that is summed in full precision.


def activated(
    rows: tf.RaggedTensor,
    bias: tf.Tensor | None,
    activation: Callable[[tf.Tensor], tf.Tensor] | None,
) -> tf.RaggedTensor:
    if bias is not None:
        rows = rows.with_flat_values(add_bias(opened(rows).flat_values, bias))
    values = closed(rows).flat_values
    return rows.with_flat_values(values if activation is None else activation(values))


@one_call(1, 0)
def add_bias(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return Op(_biased, lambda g, x, bias: [g, tf.cast(total(g), bias.dtype)])(x, bias)


def _biased(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    # A sum would be fused with the product before it into a oneDNN op, which takes a millisecond or
    # more to set up for each new number of steps.
    return x - bias * -1
