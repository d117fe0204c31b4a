"""Dividing by a count or a long sum, in a way that survives 8-bit quantisation.

LiteRT's converter rounds the inputs of a division to 256 levels, so beside a row of 300 steps the
length 1 could become 0 or 2. It leaves powers and segment products in floats. So a graph that may
be converted divides with those, and only the result is rounded.
"""

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import on_host, sizes


def may_be_quantised(x: tf.Tensor) -> bool:
    now = mode.current()
    return now.portable and not now.forward and x.dtype == tf.float32


def reciprocal(x: tf.Tensor, power: float = 1) -> tf.Tensor:
    """`x ** -power`, for positive `x`."""
    if not may_be_quantised(x):
        return 1 / (x if power == 1 else x**power)
    return tf.pow(tf.pow(x, -power / 4), 4)  # a single power would be rewritten as a division


def over_counts(x: tf.Tensor, counts: tf.Tensor, power: float = 1) -> tf.Tensor:
    """Each row of `x` over its integer count to the `power`. A count below 1 is taken as 1."""
    counts = on_host(lambda: tf.reshape(tf.maximum(counts, 1), [-1] + [1] * (x.shape.rank - 1)))()
    divisors = tf.cast(counts, x.dtype)
    if not may_be_quantised(x):
        return x / (divisors if power == 1 else divisors**power)
    rows, factors = tf.shape(x)[0], tf.broadcast_to(reciprocal(divisors, power), sizes(x))
    pairs = on_host(lambda: tf.tile(tf.range(rows), [2]))()
    return tf.math.unsorted_segment_prod(tf.concat([x, factors], 0), pairs, rows)
