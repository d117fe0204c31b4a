"""Power iteration towards the leading singular vectors of a linear map."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

MAX_ITERATIONS = 100_000
STALE = 0.05  # a jump in sigma this large, relatively, means that the weight was replaced
MOST_TO_CONVERGE = 500

Map = Callable[[tf.Tensor], tf.Tensor]


class Iteration(NamedTuple):
    times: int
    eps: float
    adaptive: bool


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


def iterate(apply: Map, adjoint: Map, u: tf.Tensor, v: tf.Tensor, how: Iteration) -> Any:
    """The new `u` and `v`, as constants."""

    def step(u: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        v = unit(adjoint(u), v, how.eps)
        return unit(apply(v), u, how.eps), v

    if how.adaptive:
        vectors = _track(apply, adjoint, u, v, how.times, how.eps)
    else:
        vectors = repeat(step, (u, v), how.times)
    return [
        tf.reshape(tf.stop_gradient(x), tf.shape(y)) for x, y in zip(vectors, (u, v), strict=True)
    ]


def _track(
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


def _loop(condition: Callable[..., Any], step: Callable[..., Any], state: Any, most: int) -> Any:
    loose = tuple(tf.TensorShape([None] * x.shape.rank) for x in state)
    return tf.while_loop(condition, step, state, loose, maximum_iterations=most)
