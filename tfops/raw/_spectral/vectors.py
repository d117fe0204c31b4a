"""What the ways of finding a leading singular vector share.

Vectors lie along the last axis. Any axis before it holds independent groups.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf


class Linear(NamedTuple):
    """A map M, and if it is small enough for `squaring`, its Gram matrix and scale."""

    apply: Callable[[tf.Tensor], tf.Tensor]
    adjoint: Callable[[tf.Tensor], tf.Tensor]
    gram: tuple[tf.Tensor, tf.Tensor] | None = None
    gram_of_inputs: bool = False  # whether that is `M'M`, and not `MM'`


def dot(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * y, -1, keepdims=True)


def largest(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.abs(x), -1, keepdims=True)


def or_one(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(x, 0), tf.ones_like(x), x)


def usable(x: tf.Tensor) -> tf.Tensor:
    """Whether `x` is positive and finite."""
    return (x > 0) & (x < math.inf)


def unit(x: tf.Tensor, fallback: tf.Tensor, eps: float = 0.0, relative: bool = True) -> tf.Tensor:
    """`x / (|x| + eps)`, or `fallback` for zeros or NaN, from which no iteration could recover."""
    scale = largest(x)
    x = x / scale  # so that its squares neither overflow nor vanish
    norm = tf.sqrt(dot(x, x))
    return tf.where(norm > 0, x / (norm + (eps if relative else eps / scale)), fallback)


def probe(like: tf.Tensor) -> tf.Tensor:
    """A fixed vector that is as good as random. It needs no seed, and converts to any format."""
    i = tf.cast(tf.range(tf.shape(like)[-1]), like.dtype)
    return tf.sin(i * i * 0.618 + i + 1) + tf.zeros_like(like)


def loop(condition: Callable[..., Any], step: Callable[..., Any], state: Any, most: int) -> Any:
    loose = tuple(tf.TensorShape([None] * x.shape.rank) for x in state)
    return tf.while_loop(condition, step, tuple(state), loose, maximum_iterations=most)
