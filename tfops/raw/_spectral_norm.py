"""Spectral normalisation, with the gradient that flows through sigma."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import accumulator, sizes
from tfops._core.op import no_autograph
from tfops.raw._spectral.maps import normalise_matrix, normalise_operator, other_axes, sizes_of
from tfops.raw._spectral.power_iteration import MAX_ITERATIONS, Iteration, check_tolerance


class SpectralNormResult(NamedTuple):
    weight: tf.Tensor
    u: tf.Tensor
    v: tf.Tensor
    sigma: tf.Tensor


@no_autograph
def spectral_norm(
    weight: Any,
    u: Any,
    v: Any,
    *,
    dim: int | Sequence[int] = 0,
    power_iters: int = 1,
    eps: float = 1e-12,
    adaptive: bool = False,
    max_norm: float | None = None,
    tolerance: float | None = None,
    groups: int = 1,
) -> SpectralNormResult:
    """Divide `weight` by an estimate of its largest singular value (arXiv:1802.05957).

    Let M be `weight` with the axes `dim` first and the others flattened in order, `[h, w]`. Each
    iteration sets `v = M'u / (|M'u| + eps)`, then `u = Mv / (|Mv| + eps)`, and `sigma = u'Mv`. The
    gradient flows through sigma and holds the final `u` and `v` constant. A zero weight gives
    zeros and passes its gradient on unscaled. It leaves `u` and `v` as they were, and so does NaN.

    Args:
        weight: Floats of rank 2 or more. Half precision iterates in float32.
        u: `[h]` or `[h, 1]`.
        v: `[w]` or `[w, 1]`.
        dim: The axis of the outputs, or several, which are flattened in ascending order.
        power_iters: The number of iterations, 0 or more.
        eps: Added to each norm. Keep it far below sigma.
        adaptive: Iterate as `SpectralNorm` does: `eps` is relative to the weight's scale, and if
            sigma proves to be off by over 5%, the iterations go on until `u` and `v` converge.
        max_norm: If given, only shrink: scale by `min(1, max_norm / sigma)`.
        tolerance: If given, in place of those iterations, refine sigma until its estimated relative
            error is below this, as `SpectralNorm` does.
        groups: The number of equal groups to split the rows of M into, each with its own sigma.
            `v` is then `[groups * w]`, and `sigma` is `[groups]`.

    Returns:
        The named tuple `(weight, u, v, sigma)`. The first three have the shapes and dtypes that
            were passed. `sigma` is a scalar, in float32 for a half-precision weight.

    >>> weight = [[4.0, 0.0], [0.0, 1.0]]
    >>> result = tfops.raw.spectral_norm(weight, [1.0, 1.0], [1.0, 1.0], power_iters=20)
    >>> result.weight.numpy().round(3).tolist(), round(float(result.sigma), 3)
    ([[1.0, 0.0], [0.0, 0.25]], 4.0)
    """
    weight = checks.floats("weight", checks.dense("weight", weight))
    rank = weight.shape.rank
    if rank < 2 or 0 in weight.shape.as_list():
        raise ValueError(
            f"`weight` must have rank 2 or more and not be empty. Received: shape {weight.shape}"
        )
    listed = dim if isinstance(dim, list | tuple) else [dim]
    outputs = sorted(checks.integer("dim", axis, -rank, rank - 1) % rank for axis in listed)
    if len(set(outputs)) < len(outputs):
        raise ValueError(f"`dim` must name distinct axes. Received: dim={dim} for rank {rank}")
    how = _check_iteration(power_iters, eps, adaptive, tolerance)
    height = math.prod(sizes_of(weight, outputs))
    width = math.prod(sizes_of(weight, other_axes(weight, outputs)))
    groups = checks.integer("groups", groups, 1)
    if groups > 1 and (not isinstance(height, int) or height % groups):
        raise ValueError(
            f"`groups` must divide the size of axis {dim} of `weight`, which must be known. "
            f"Received: groups={groups} for shape {weight.shape}"
        )
    dtype, inputs = accumulator(weight.dtype), f"the axes of `weight` other than {dim}"
    u, left = _vector("u", u, height, f"axis {dim} of `weight`", dtype)
    v, right = _vector("v", v, groups * width, inputs + ", times `groups`" * (groups > 1), dtype)
    results = normalise_matrix(weight, left, right, outputs, groups, how)
    return _result(weight, u, v, max_norm, *results)


@no_autograph
def operator_norm(
    weight: Any,
    u: Any,
    v: Any,
    operator: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    *,
    power_iters: int = 1,
    eps: float = 1e-12,
    adaptive: bool = False,
    max_norm: float | None = None,
    tolerance: float | None = None,
) -> SpectralNormResult:
    """`spectral_norm` of any linear map that `weight` scales, such as a whole convolution.

    Args:
        weight: Floats of any shape.
        u: Shaped like the map's output.
        v: Shaped like the map's input.
        operator: `operator(weight, v)` gives the output. It must be linear in each argument, and
            differentiable. Half precision reaches it as float32.
        power_iters, eps, adaptive, max_norm, tolerance: As for `spectral_norm`.

    Returns:
        The named tuple `(weight, u, v, sigma)`, as from `spectral_norm`.

    >>> def convolve(weight, x):
    ...     return tf.nn.conv1d(x, weight, 1, "SAME")
    >>> x = tf.ones([1, 64, 1])
    >>> result = tfops.raw.operator_norm(tf.ones([3, 1, 1]), x, x, convolve, power_iters=50)
    >>> round(float(result.sigma), 2)
    3.0
    """
    weight = checks.floats("weight", checks.dense("weight", weight))
    if not callable(operator):
        raise TypeError(f"`operator` must be a function of (weight, v). Received: {operator!r}")
    how, dtype = _check_iteration(power_iters, eps, adaptive, tolerance), accumulator(weight.dtype)
    u, v = (checks.floats(name, checks.dense(name, x, dtype)) for name, x in (("u", u), ("v", v)))

    def on_flat(weight: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        image = operator(weight, _shaped_like(v, x))
        rule = "`u` must have the shape that `operator` returns"
        if not image.shape.is_compatible_with(u.shape):
            raise ValueError(f"{rule}, {image.shape}. Received: shape {u.shape}")
        if not (image.shape.is_fully_defined() and u.shape.is_fully_defined()):
            wanted, found = tf.shape(image), tf.shape(u)
            fits = tf.reduce_all(tf.equal(wanted, found))
            image = checks.require(image, fits, rule + ", {}. Received: shape {}", wanted, found)
        return tf.reshape(image, [-1])

    results = normalise_operator(weight, _flat(u, dtype), _flat(v, dtype), on_flat, how)
    return _result(weight, u, v, max_norm, *results)


def _check_iteration(power_iters: Any, eps: Any, adaptive: bool, tolerance: Any) -> Iteration:
    times = checks.integer("power_iters", power_iters, 1 if adaptive else 0, MAX_ITERATIONS)
    eps = checks.magnitude("eps", eps, allow_zero=True)
    return Iteration(times, eps, bool(adaptive), check_tolerance(tolerance))


def _result(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, max_norm: Any, *results: tf.Tensor
) -> SpectralNormResult:
    """Apply `max_norm` to the `results`, and give the new vectors the form of the old."""
    normalised, sigma_of_each, sigma, *vectors = results
    if max_norm is not None:
        max_norm = checks.magnitude("max_norm", max_norm, allow_zero=False)
        normalised = tf.where(sigma_of_each > max_norm, max_norm * normalised, weight)
    new_u, new_v = (
        _shaped_like(old, tf.cast(tf.stop_gradient(new), old.dtype))
        for old, new in zip((u, v), vectors, strict=True)
    )
    return SpectralNormResult(normalised, new_u, new_v, sigma)


def _flat(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.stop_gradient(tf.cast(tf.reshape(x, [-1]), dtype))


def _vector(
    name: str, value: Any, size: Any, source: str, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `u` or `v` as it was given, and as the flat vector that the kernel takes."""
    x = checks.floats(name, checks.dense(name, value, dtype))
    known = size if isinstance(size, int) else None
    rule = f"`{name}` must have shape [n] or [n, 1], where n is the size of {source}"
    if not (x.shape.is_compatible_with([known]) or x.shape.is_compatible_with([known, 1])):
        raise ValueError(f"{rule}, {known}. Received: shape {x.shape}")
    flat = _flat(x, dtype)
    if known is None or not x.shape.is_fully_defined():
        fits = tf.equal(tf.size(x), size)
        flat = checks.require(flat, fits, rule + ", {}. Received: shape {}", size, tf.shape(x))
    return x, flat


def _shaped_like(given: tf.Tensor, flat: tf.Tensor) -> tf.Tensor:
    return tf.reshape(flat, sizes(given))
