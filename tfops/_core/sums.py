"""Sums of many terms that don't drift.

Added one by one, a million float32 terms can be 1% off. So no running sum here takes more than a
few hundred: the terms are added in chunks, then the chunks in chunks, then what is left.
"""

import math

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import on_host, scatter_sum, sizes
from tfops._core.precision import widened
from tfops._core.rows import row_of
from tfops._core.tracing import one_call, shared

CHUNK = 256
ROUNDS = 2


@one_call(1)
@shared
def total(x: tf.Tensor) -> tf.Tensor:
    """The sum over the first axis, in float32 for half precision."""
    if mode.current().gpu:  # a GPU's sum is pairwise, so it doesn't drift
        return tf.reduce_sum(widened(x), 0)
    (count, *shape), sums = sizes(x), []
    # Flat, since TensorFlow copies a slice of a matrix unless each of its rows is aligned.
    x, width = tf.reshape(widened(x), [-1]), math.prod(shape)
    for _ in range(ROUNDS):
        count //= CHUNK
        end = tf.cast(count, tf.int64) * tf.cast(CHUNK * width, tf.int64)
        sums.append(x[end:])
        x = tf.reduce_sum(tf.reshape(x[:end], [CHUNK, end // CHUNK]), 0)
    return tf.reduce_sum(tf.reshape(tf.concat([x, *sums], 0), [-1, *shape]), 0)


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
