"""Sums of many terms that don't drift, and the means and biases that go with them.

Added one by one, a million float32 terms can be 1% off. So no running sum here takes more than a
few hundred: the terms are added in chunks, then the chunks in chunks, then what is left.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core.indexing import on_host, sizes, widened
from tfops._core.op import Op, one_call, shared
from tfops._core.room import closed, opened

CHUNK = 256
ROUNDS = 2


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


def few_sums(x: tf.Tensor, ids: tf.Tensor, count: int, chunk: int) -> tf.Tensor:
    """Sums over `count` segments, for `ids` of shape `[items, ids]`, `chunk` items at a time."""
    items = tf.shape(x)[0]
    chunks = items // chunk + 1
    cells = on_host(lambda: tf.range(items)[:, None] // chunk * count + ids)()
    sums = tf.math.unsorted_segment_sum(x, cells, chunks * count)
    return total(tf.reshape(sums, [chunks, count, *sizes(x)[2:]]))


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
