"""Dividing by a count or a long sum, in a way that survives 8-bit quantisation.

LiteRT's converter rounds the inputs of a division to 256 levels, so beside a row of 300 steps the
length 1 could become 0 or 2. It leaves a division in floats if a `where` chooses between the
quotient and the dividend. `tests/test_int8.py` fails if that changes.
"""

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import on_host


def may_be_quantised(x: tf.Tensor) -> bool:
    now = mode.current()
    return now.portable and not now.forward and x.dtype == tf.float32


def over_counts(x: tf.Tensor, counts: tf.Tensor, root: bool = False) -> tf.Tensor:
    """Each row of `x` over its integer count, or over the root of that. A count is at least 1."""
    counts = on_host(lambda: tf.reshape(tf.maximum(counts, 1), [-1] + [1] * (x.shape.rank - 1)))()
    divisors = tf.cast(counts, x.dtype)
    if not may_be_quantised(x):
        return x / (divisors**0.5 if root else divisors)
    quotients = x / (_power(divisors, 0.5) if root else divisors)
    return tf.where(on_host(tf.equal)(counts, 1), x, quotients)


def reciprocal(x: tf.Tensor) -> tf.Tensor:
    """`1 / x`, for positive `x`."""
    return _power(x, -1) if may_be_quantised(x) else 1 / x


def _power(x: tf.Tensor, exponent: float) -> tf.Tensor:
    """LiteRT leaves powers in floats too, but rewrites a single one as a division or a root."""
    return tf.pow(tf.pow(x, exponent / 4), 4)
