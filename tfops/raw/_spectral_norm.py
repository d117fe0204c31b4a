"""Spectral normalisation, with the gradient that flows through sigma."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfops.raw import _checks
from tfops.raw._kernel import accumulator, kernel, op, with_gradient
from tfops.raw._power_iteration import MAX_ITERATIONS, Matrix, or_one, repeat, unit


class SpectralNormResult(NamedTuple):
    weight: tf.Tensor
    u: tf.Tensor
    v: tf.Tensor
    sigma: tf.Tensor


@op
def spectral_norm(
    weight: Any, u: Any, v: Any, *, dim: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> SpectralNormResult:
    """Divide `weight` by an estimate of its largest singular value.

    Let M be `weight` with axis `dim` first and the others flattened in order, `[h, w]`. Each
    iteration sets `v = M'u / (|M'u| + eps)`, then `u = Mv / (|Mv| + eps)`, and `sigma = u'Mv`. The
    gradient flows through sigma and holds the final `u` and `v` constant. A zero weight gives
    zeros, leaves `u` and `v` as they were, and passes its gradient on unscaled.

    Args:
        weight: Floats of rank 2 or more. Half precision iterates in float32.
        u: `[h]` or `[h, 1]`.
        v: `[w]` or `[w, 1]`.
        dim: The axis of the outputs.
        power_iters: The number of iterations, 0 or more.
        eps: Added to each norm. Keep it far below sigma.

    Returns:
        The named tuple `(weight, u, v, sigma)`. The first three have the shapes and dtypes that
        were passed. `sigma` is a scalar, in float32 for a half-precision weight.

    >>> weight = [[4.0, 0.0], [0.0, 1.0]]
    >>> result = tfops.raw.spectral_norm(weight, [1.0, 1.0], [1.0, 1.0], power_iters=20)
    >>> result.weight.numpy().round(3).tolist(), round(float(result.sigma), 3)
    ([[1.0, 0.0], [0.0, 0.25]], 4.0)
    """
    weight = _checks.floats("weight", _checks.dense("weight", weight))
    rank = weight.shape.rank
    if rank < 2 or 0 in weight.shape.as_list():
        raise ValueError(
            f"`weight` must have rank 2 or more and not be empty. Received: shape {weight.shape}"
        )
    dim = _checks.integer("dim", dim, -rank, rank - 1) % rank
    power_iters = _checks.integer("power_iters", power_iters, 0, MAX_ITERATIONS)
    eps = _checks.magnitude("eps", eps, allow_zero=True)
    sizes = [tf.shape(weight)[i] if n is None else n for i, n in enumerate(weight.shape)]
    height, width = sizes[dim], math.prod(sizes[:dim] + sizes[dim + 1 :])
    dtype = accumulator(weight.dtype)
    u, left = _vector("u", u, height, f"axis {dim} of `weight`", dtype)
    v, right = _vector("v", v, width, f"the axes of `weight` other than {dim}", dtype)

    # With the outputs first or last, the weight is already M or its transpose as it lies in memory.
    side, order = int(dim == rank - 1), [*range(rank)]
    if not side:
        order.insert(0, order.pop(dim))
    matrix = tf.reshape(tf.transpose(weight, order), [width, height] if side else [height, width])

    def forward(matrix: tf.Tensor) -> tuple[Any, Any]:
        outputs = _normalise(matrix, left, right, dim=side, iterations=power_iters, eps=eps)
        return outputs, outputs[2:]

    def backward(g: tf.Tensor, g_sigma: tf.Tensor, _u: Any, _v: Any, *saved: Any) -> tf.Tensor:
        return _normalise_gradient(g, g_sigma, *saved, dim=side)

    matrix, sigma, left, right = with_gradient(forward, backward, matrix)
    moved = tf.reshape(matrix, [sizes[axis] for axis in order])
    result = tf.transpose(moved, [order.index(axis) for axis in range(rank)])
    return SpectralNormResult(result, _shaped_like(u, left), _shaped_like(v, right), sigma)


def _vector(
    name: str, value: Any, size: Any, source: str, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `u` or `v` as it was given, and as the flat vector that the kernel takes."""
    x = _checks.floats(name, _checks.dense(name, value, dtype))
    known = size if isinstance(size, int) else None
    rule = f"`{name}` must have shape [n] or [n, 1], where n is the size of {source}"
    if not (x.shape.is_compatible_with([known]) or x.shape.is_compatible_with([known, 1])):
        raise ValueError(f"{rule}, {known}. Received: shape {x.shape}")
    flat = tf.stop_gradient(tf.cast(tf.reshape(x, [-1]), dtype))
    if known is None or not x.shape.is_fully_defined():
        fits = tf.equal(tf.size(x), size)
        flat = _checks.require(flat, fits, rule + ", {}. Received: shape {}", size, tf.shape(x))
    return x, flat


def _shaped_like(given: tf.Tensor, flat: tf.Tensor) -> tf.Tensor:
    result = tf.reshape(tf.cast(tf.stop_gradient(flat), given.dtype), tf.shape(given))
    result.set_shape(given.shape)
    return result


@kernel
def _normalise(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int, iterations: int, eps: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    matrix, frozen = Matrix(weight, dim), Matrix(tf.stop_gradient(weight), dim)

    def step(u: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        v = unit(frozen.adjoint(u), v, eps)
        return unit(frozen.apply(v), u, eps), v

    u, v = map(tf.stop_gradient, repeat(step, (u, v), iterations))
    sigma = tf.reduce_sum(u * matrix.apply(v))
    wide = matrix.values
    # Only 0 / 0 is excused. A real weight over a zero sigma must not pass as normalised.
    divisor = tf.where(tf.equal(sigma, 0) & tf.equal(wide, 0), tf.ones_like(sigma), sigma)
    return tf.cast(wide / divisor, weight.dtype), sigma, u, v


@kernel
def _normalise_gradient(
    g: tf.Tensor, g_sigma: tf.Tensor, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int
) -> tf.Tensor:
    matrix = Matrix(weight, dim)
    # Sigma is worked out again so that second derivatives see how it depends on the weight.
    sigma = or_one(tf.reduce_sum(u * matrix.apply(v)))
    g = tf.cast(g, sigma.dtype)
    through_sigma = g_sigma - tf.reduce_sum(g * matrix.values) / sigma / sigma
    return tf.cast(g / sigma + matrix.outer(through_sigma * u, v), weight.dtype)
