"""The leading eigenvector of a small Gram matrix `S`, by repeated squaring.

`k` squarings are `p = 2**k` power iterations from every direction at once, so nothing can hide from
them. For `n` rows, the singular value that they find is low by at most `ln(n) / (2 p)` of itself.
"""

import math

import tensorflow as tf

from tfops.raw._spectral.vectors import dot

MOST_ROWS = 128


def suits(height: int | None, width: int | None) -> bool:
    """Whether forming `S` costs less than the passes over the weight that it saves."""
    if height is None or width is None:
        return False
    short, long = sorted((height, width))
    return short <= 16 or (short <= MOST_ROWS and short * short * long <= 2**25)


def rounds_for(tolerance: float) -> int:
    return max(math.ceil(math.log(math.log(MOST_ROWS) / (2 * tolerance), 8)), 1)


def gram(matrix: tf.Tensor, of_columns: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """`S` of `matrix / scale`, and that scale."""
    scale = tf.reduce_max(tf.abs(matrix), [-2, -1], keepdims=True)
    matrix = matrix / scale
    product = tf.matmul(matrix, matrix, transpose_a=of_columns, transpose_b=not of_columns)
    return product, scale[..., 0]


def inner(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * y, [-2, -1], keepdims=True)


def sharpened(power: tf.Tensor, rounds: int) -> tf.Tensor:
    """`power ** (8 ** rounds)`, scaled to a trace of 1."""
    power = power * tf.math.rsqrt(inner(power, power))
    for _ in range(rounds):
        power = power @ power
        power = power @ power
        power = power * tf.math.rsqrt(inner(power, power))
        power = power @ power
    return power


def leading(power: tf.Tensor) -> tf.Tensor:
    """The longest row of `power`, which is sure to have a share of the leading direction."""
    longest = tf.argmax(dot(power, power), -2, tf.int32)
    chosen = tf.equal(tf.range(tf.shape(power)[-1]), longest)
    return tf.reduce_sum(power * tf.cast(chosen, power.dtype)[..., None], -2)
