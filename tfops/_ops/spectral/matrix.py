"""Dividing a weight by its largest singular value as a matrix.

Miyato et al., "Spectral Normalization for Generative Adversarial Networks", 2018, arXiv:1802.05957.
"""

import math
from typing import Any

import tensorflow as tf

from tfops._core.kernel import kernel
from tfops._core.op import Op, Saving
from tfops._core.precision import widened
from tfops._core.tracing import one_call
from tfops._ops.spectral.power_iteration import Iteration, iterate, or_one


class Matrix:
    """A rank-2 weight as the map M whose outputs are axis `dim`, in the dtype it iterates in."""

    def __init__(self, weight: tf.Tensor, dim: int) -> None:
        self.values = widened(weight)
        self._transposed = dim == 1

    def apply(self, v: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self.values, v, transpose_a=self._transposed)

    def adjoint(self, u: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self.values, u, transpose_a=not self._transposed)

    def outer(self, u: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        """`u v'`, laid out like the weight."""
        return v[:, None] * u if self._transposed else u[:, None] * v


def sizes_of(weight: tf.Tensor, axes: list[int]) -> list[Any]:
    return [tf.shape(weight)[i] if weight.shape[i] is None else weight.shape[i] for i in axes]


def other_axes(weight: tf.Tensor, outputs: list[int]) -> list[int]:
    return [axis for axis in range(weight.shape.rank) if axis not in outputs]


def normalise(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, outputs: list[int], how: Iteration
) -> tuple[tf.Tensor, ...]:
    """`weight / sigma`, sigma, and the new `u` and `v`, for the ascending axes `outputs`."""
    inputs = other_axes(weight, outputs)
    # With the outputs first or last, the weight is already M or its transpose as it lies in memory.
    dim = int(weight.shape.rank - 1 in outputs)
    rows, columns = (inputs, outputs) if dim else (outputs, inputs)
    order = rows + columns
    shape = [math.prod(sizes_of(weight, axes)) for axes in (rows, columns)]
    matrix = tf.reshape(tf.transpose(weight, order), shape)
    matrix, *others = _normalise_matrix(matrix, u, v, dim=dim, how=how)
    moved = tf.reshape(matrix, sizes_of(weight, order))
    return tf.transpose(moved, [order.index(axis) for axis in range(len(order))]), *others


@one_call(2, 1, 1)
def _normalise_matrix(matrix: tf.Tensor, u: tf.Tensor, v: tf.Tensor, **options: Any) -> Any:
    return Op(_forward, _backward)(matrix, layout=(u, v), **options)


def _forward(matrix: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int, how: Iteration) -> Saving:
    outputs = _normalise(matrix, u, v, dim=dim, how=how)
    return Saving(outputs, outputs[2:])


def _backward(g: tf.Tensor, g_sigma: tf.Tensor, *others: Any, dim: int, how: Iteration) -> Any:
    _g_u, _g_v, matrix, _old_u, _old_v, u, v = others
    return _normalise_gradient(g, g_sigma, matrix, u, v, dim=dim)


@kernel(pays_on_cpu=True)
def _normalise(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int, how: Iteration
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    matrix, frozen = Matrix(weight, dim), Matrix(tf.stop_gradient(weight), dim)
    u, v = iterate(frozen.apply, frozen.adjoint, u, v, how)
    sigma = tf.reduce_sum(u * matrix.apply(v))
    wide = matrix.values
    # Only 0 / 0 is excused. A real weight over a zero sigma must not pass as normalised.
    divisor = tf.where(tf.equal(sigma, 0) & tf.equal(wide, 0), tf.ones_like(sigma), sigma)
    return tf.cast(wide / divisor, weight.dtype), sigma, u, v


@kernel(pays_on_cpu=True)
def _normalise_gradient(
    g: tf.Tensor, g_sigma: tf.Tensor, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int
) -> tf.Tensor:
    matrix = Matrix(weight, dim)
    # Sigma is worked out again so that second derivatives see how it depends on the weight.
    sigma = or_one(tf.reduce_sum(u * matrix.apply(v)))
    g = tf.cast(g, sigma.dtype)
    through_sigma = g_sigma - tf.reduce_sum(g * matrix.values) / sigma / sigma
    return tf.cast(g / sigma + matrix.outer(through_sigma * u, v), weight.dtype)
