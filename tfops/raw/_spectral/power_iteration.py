"""Following the leading singular vectors of a linear map from one call to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops.raw._spectral import lanczos, squaring
from tfops.raw._spectral.vectors import Linear, dot, largest, loop, probe, unit, usable

MAX_ITERATIONS = 100_000
STALE = 0.05  # a sigma that is off by this much, relatively, means that the weight was replaced
MOST_TO_CONVERGE = 500


class Iteration(NamedTuple):
    times: int
    eps: float
    adaptive: bool
    tolerance: float | None

    @property
    def self_correcting(self) -> bool:
        return self.adaptive or self.tolerance is not None


def check_tolerance(value: Any) -> float | None:
    if value is not None and not 1e-15 <= checks.number("tolerance", value) < 1:
        raise ValueError(
            f"`tolerance` must be None, or from 1e-15 to below 1. Received: tolerance={value!r}"
        )
    return None if value is None else float(value)


def iterate(linear: Linear, u: tf.Tensor, v: tf.Tensor, how: Iteration) -> Any:
    """The new `u` and `v`, as constants."""

    def step(u: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        v = unit(linear.adjoint(u), v, how.eps, relative=False)
        return unit(linear.apply(v), u, how.eps, relative=False), v

    if how.tolerance is not None:
        vectors = _refine(linear, u, v, how.tolerance, how.eps)
    elif how.adaptive:
        vectors = _track(linear, u, v, how.times, how.eps)
    else:
        vectors = _repeat(step, (u, v), how.times)
    return [
        tf.reshape(tf.stop_gradient(x), tf.shape(y)) for x, y in zip(vectors, (u, v), strict=True)
    ]


def _repeat(step: Callable[..., Any], state: tuple[tf.Tensor, ...], times: int) -> Any:
    """Apply `step` to `state`. The usual single step stays out of a loop, so that XLA fuses it."""
    if times < 2:
        return step(*state) if times else state
    return loop(lambda *_: True, step, state, times)


def _step(linear: Linear, start: tf.Tensor, u: tf.Tensor, v: tf.Tensor, eps: float) -> Any:
    """One iteration from `start`. Returns the new `u` and `v`, and sigma before and after.

    If a new vector would be zero or NaN, the given `u` or `v` is kept.
    """
    pulled = linear.adjoint(start)
    new_v = unit(pulled, v, eps)
    pushed = linear.apply(new_v)
    new_u = unit(pushed, u, eps)
    return new_u, new_v, dot(pulled, v), dot(pushed, new_u)


def _from_power(linear: Linear, power: tf.Tensor) -> tf.Tensor:
    """The direction of `u`, from a power of the Gram matrix."""
    vector = squaring.leading(power)
    if linear.gram_of_inputs:
        vector = linear.apply(vector)
    return vector / largest(vector)


def _refine(linear: Linear, u: tf.Tensor, v: tf.Tensor, tolerance: float, eps: float) -> Any:
    if linear.gram is None:
        start = lanczos.leading(linear, u, tolerance)
    else:
        power = squaring.sharpened(linear.gram[0], squaring.rounds_for(tolerance))
        start = _from_power(linear, power)
    return _step(linear, start, u, v, eps)[:2]


def _track(linear: Linear, u: tf.Tensor, v: tf.Tensor, times: int, eps: float) -> Any:
    """Iterate `times` times, with `eps` relative to the map's scale.

    That is enough to follow an optimizer. But `u` and `v` may belong to another weight, as after
    `set_weights`. Then sigma jumps, or if they happen to be singular vectors of this one too, a
    search that ignores them finds a larger one. In either case, go on until they converge.
    """

    def step(u: tf.Tensor, v: tf.Tensor, _: tf.Tensor) -> Any:
        u, v, _, sigma = _step(linear, u, u, v, eps)
        return u, v, sigma

    u, v, before, after = _step(linear, u, u, v, eps)
    u, v, sigma = _repeat(step, (u, v, after), times - 1)
    rival, found = _search(linear, u)
    hidden = usable(rival) & ((rival > (1 + STALE) * sigma) | tf.not_equal(sigma, sigma))
    stale = tf.reduce_any(hidden | (tf.abs(after - before) > STALE * after))
    settled = (1e-13 if u.dtype == tf.float64 else 1e-6) ** 2

    def converge(u: tf.Tensor, v: tf.Tensor, found: tf.Tensor, _: tf.Tensor) -> Any:
        if linear.gram is None:
            new_u, v = _step(linear, found, u, v, eps)[:2]
            return new_u, v, new_u, tf.reduce_any(dot(new_u - found, new_u - found) > settled)
        power = squaring.sharpened(found, 1)
        u, v = _step(linear, _from_power(linear, power), u, v, eps)[:2]
        return u, v, power, tf.reduce_any(squaring.inner(power - found, power - found) > settled)

    if linear.gram is None:
        found = tf.where(hidden, found, u)
    most = MOST_TO_CONVERGE if linear.gram is None else squaring.rounds_for(settled**0.5)
    return loop(lambda *state: state[-1], converge, (u, v, found, stale), most)[:2]


def _search(linear: Linear, like: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A lower bound of sigma, and where it was found: in a Gram matrix's power, or in a vector."""
    if linear.gram is not None:
        gram, scale = linear.gram
        power = squaring.sharpened(gram, 2)
        return scale * tf.sqrt(squaring.inner(power, gram)[..., 0]), power
    pulled = linear.adjoint(probe(like))
    scale = largest(pulled)
    pulled = linear.adjoint(linear.apply(pulled / scale) / scale) / scale
    pushed = linear.apply(pulled) / scale
    return scale * tf.sqrt(dot(pushed, pushed) / dot(pulled, pulled)), pushed
