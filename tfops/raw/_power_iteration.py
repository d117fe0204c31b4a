"""Power iteration towards the leading singular vectors of a linear map."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops.raw._kernel import accumulator, kernel

MAX_ITERATIONS = 100_000
STALE = 0.05  # a jump in sigma this large, relatively, means that the weight was replaced
MOST_TO_CONVERGE = 500

Map = Callable[[tf.Tensor], tf.Tensor]


class Matrix:
    """A rank-2 weight as the map M whose outputs are axis `dim`, in the dtype it iterates in."""

    def __init__(self, weight: tf.Tensor, dim: int) -> None:
        self.values = tf.cast(weight, accumulator(weight.dtype))
        self._transposed = dim == 1

    def apply(self, v: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self.values, v, transpose_a=self._transposed)

    def adjoint(self, u: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self.values, u, transpose_a=not self._transposed)

    def outer(self, u: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        """`u v'`, laid out like the weight."""
        return v[:, None] * u if self._transposed else u[:, None] * v


def rescaled(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`x` over its largest magnitude, whose squares neither overflow nor vanish, and that scale."""
    scale = tf.reduce_max(tf.abs(x))
    return x / or_one(scale), scale


def unit(x: tf.Tensor, fallback: tf.Tensor, eps: float) -> tf.Tensor:
    """`x / (|x| + eps)`, or `fallback` for a zero `x`, from which no iteration could recover."""
    x, scale = rescaled(x)
    norm = tf.sqrt(tf.reduce_sum(x * x)) + eps / or_one(scale)
    return tf.where(tf.equal(scale, 0), fallback, x / or_one(norm))


def repeat(step: Callable[..., Any], state: tuple[tf.Tensor, ...], times: int) -> Any:
    """Apply `step` to `state`. The usual single step stays out of a loop, so that XLA fuses it."""
    if times < 2:
        return step(*state) if times else state
    return _loop(lambda *_: True, step, state, times)


def or_one(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(x, 0), tf.ones_like(x), x)


def track(
    apply: Map, adjoint: Map, u: tf.Tensor, v: tf.Tensor, times: int, eps: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Iterate `times` times, with `eps` relative to the map's scale.

    That is enough to follow an optimizer. If it shows that `u` and `v` belong to another weight,
    as after `set_weights`, go on until they converge.
    """

    def step(u: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        pulled = adjoint(u)
        new_v = unit(rescaled(pulled)[0], v, eps)
        pushed = apply(new_v)
        new_u = unit(rescaled(pushed)[0], u, eps)
        return new_u, new_v, tf.reduce_sum(pulled * v), tf.reduce_sum(pushed * new_u)

    def converge(u: tf.Tensor, v: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        new_u, new_v = step(u, v)[:2]
        tolerance = 1e-13 if u.dtype == tf.float64 else 1e-6
        return new_u, new_v, tf.reduce_sum(tf.square(new_u - u)) > tolerance**2

    u, v, before, after = step(u, v)
    u, v = repeat(lambda u, v: step(u, v)[:2], (u, v), times - 1)
    stale = tf.abs(after - before) > STALE * after
    return _loop(lambda u, v, moving: moving, converge, (u, v, stale), MOST_TO_CONVERGE)[:2]


@kernel
def track_matrix(weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, times: int, eps: float) -> Any:
    """`track` for a matrix with its outputs last."""
    matrix = Matrix(weight, 1)
    return track(matrix.apply, matrix.adjoint, u, v, times, eps)


def _loop(condition: Callable[..., Any], step: Callable[..., Any], state: Any, most: int) -> Any:
    loose = tuple(tf.TensorShape([None] * x.shape.rank) for x in state)
    return tf.while_loop(condition, step, state, loose, maximum_iterations=most)
