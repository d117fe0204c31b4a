"""Dividing a weight by its largest singular value, as a matrix or as an operator.

Miyato et al., "Spectral Normalization for Generative Adversarial Networks", 2018, arXiv:1802.05957.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core.indexing import widened
from tfops._core.kernel import kernel
from tfops._core.op import Op, Saving, one_call
from tfops.raw._spectral import squaring
from tfops.raw._spectral.power_iteration import Iteration, iterate
from tfops.raw._spectral.vectors import Linear, dot, or_one

LARGE = 2**21  # a weight with this many entries is always worth compiling for
Operator = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Matrix:
    """A matrix, or one for each group, as a linear map M whose outputs lie on the axis `dim`."""

    def __init__(self, weight: tf.Tensor, dim: int) -> None:
        self.values = widened(weight)
        self._transposed = dim == 1

    def apply(self, v: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self.values, v, transpose_a=self._transposed)

    def adjoint(self, u: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self.values, u, transpose_a=not self._transposed)

    def outer(self, u: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        """`u v'`, laid out like the weight."""
        rows, columns = (v, u) if self._transposed else (u, v)
        return rows[..., None] * columns[..., None, :]

    def linear(self, short_axis: int | None) -> Linear:
        """`short_axis` is 0 or 1 for a matrix that suits `squaring`."""
        if short_axis is None:
            return Linear(self.apply, self.adjoint)
        gram = squaring.gram(self.values, of_columns=bool(short_axis))
        return Linear(self.apply, self.adjoint, gram, short_axis != self._transposed)


def sizes_of(weight: tf.Tensor, axes: list[int]) -> list[Any]:
    return [tf.shape(weight)[i] if weight.shape[i] is None else weight.shape[i] for i in axes]


def other_axes(weight: tf.Tensor, outputs: list[int]) -> list[int]:
    return [axis for axis in range(weight.shape.rank) if axis not in outputs]


def normalise_matrix(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, outputs: list[int], groups: int, how: Iteration
) -> tuple[tf.Tensor, ...]:
    """`weight / sigma`, sigma for each entry, sigma, and the new `u` and `v`.

    The axes `outputs` are ascending. The `groups` are equal runs of the flattened outputs.
    """
    inputs = other_axes(weight, outputs)
    # With the outputs first or last, the weight is already M or its transpose as it lies in memory.
    dim = int(weight.shape.rank - 1 in outputs and groups == 1)
    rows, columns = (inputs, outputs) if dim else (outputs, inputs)
    order = rows + columns
    shape = [math.prod(sizes_of(weight, axes)) for axes in (rows, columns)]
    if groups > 1:
        shape = [groups, shape[0] // groups, shape[1]]
        u, v = (tf.reshape(x, [groups, -1]) for x in (u, v))
    matrix = tf.reshape(_transposed(weight, order), shape)
    height, width = matrix.shape[-2:]
    small = how.self_correcting and squaring.suits(height, width)
    # An iteration with loops takes long to compile, once for each shape of weight in a model.
    pays = not how.self_correcting or (matrix.shape.num_elements() or 0) >= LARGE
    options = {"dim": dim, "how": how, "short_axis": int(width < height) if small else None}
    result, sigma, u, v = _normalise_matrix(matrix, u, v, pays=pays, **options)

    def restored(x: tf.Tensor) -> tf.Tensor:
        moved = tf.reshape(x, sizes_of(weight, order))
        return _transposed(moved, [order.index(axis) for axis in range(len(order))])

    if groups == 1:
        sigma = tf.reshape(sigma, [])
        return restored(result), sigma, sigma, u, v
    each = restored(tf.broadcast_to(sigma[..., None], shape))
    return restored(result), each, tf.reshape(sigma, [groups]), u, v


def _transposed(x: tf.Tensor, order: list[int]) -> tf.Tensor:
    return x if order == sorted(order) else tf.transpose(x, order)


@one_call(3, 2, 2)
def _normalise_matrix(matrix: tf.Tensor, u: tf.Tensor, v: tf.Tensor, **options: Any) -> Any:
    return Op(_forward, _backward)(matrix, layout=(u, v), **options)


def _forward(matrix: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, pays: bool, **options: Any) -> Any:
    outputs = _normalise(matrix, u, v, pays_on_cpu=pays, **options)
    return Saving(outputs, outputs[2:])


def _backward(g: tf.Tensor, g_sigma: tf.Tensor, *others: Any, pays: bool, **options: Any) -> Any:
    _g_u, _g_v, matrix, _old_u, _old_v, u, v = others
    return _normalise_gradient(g, g_sigma, matrix, u, v, pays_on_cpu=pays, dim=options["dim"])


@kernel()
def _normalise(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int, how: Iteration, short_axis: Any
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    matrix, frozen = Matrix(weight, dim), Matrix(tf.stop_gradient(weight), dim)
    u, v = iterate(frozen.linear(short_axis), u, v, how)
    sigma = dot(u, matrix.apply(v))
    wide, divisor = matrix.values, sigma[..., None]
    if how.self_correcting:
        divisor = or_one(divisor)
    else:
        # Only zero weights give zeros. Any other weight over a zero sigma must not look normalised.
        divisor = tf.where(tf.equal(divisor, 0) & tf.equal(wide, 0), tf.ones_like(divisor), divisor)
    return tf.cast(wide / divisor, weight.dtype), sigma, u, v


@kernel()
def _normalise_gradient(
    g: tf.Tensor, g_sigma: tf.Tensor, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *, dim: int
) -> tf.Tensor:
    matrix = Matrix(weight, dim)
    # Sigma is worked out again so that second derivatives see how it depends on the weight.
    sigma = or_one(dot(u, matrix.apply(v)))
    g = tf.cast(g, sigma.dtype)
    through_sigma = g_sigma - squaring.inner(g, matrix.values)[..., 0] / sigma / sigma
    return tf.cast(g / sigma[..., None] + matrix.outer(through_sigma * u, v), weight.dtype)


# Dividing a weight by the norm of a linear operator that it scales, such as a convolution.
#
# Farnia, Zhang and Tse, "Generalizable Adversarial Training via Spectral Normalization", 2019,
# arXiv:1811.07457. The operator is the caller's code, so it runs plain and under plain autodiff.


def normalise_operator(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, operator: Operator, how: Iteration
) -> tuple[tf.Tensor, ...]:
    """The results of `normalise_matrix`. `operator` maps flat vectors."""
    wide = tf.cast(weight, u.dtype)
    frozen, origin = tf.stop_gradient(wide), tf.zeros_like(v)

    def apply(v: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(operator(frozen, v))

    def adjoint(u: tf.Tensor) -> tf.Tensor:
        point = tf.identity(origin)
        if not tf.executing_eagerly():  # in a variable's initializer, all tapes are paused
            return tf.stop_gradient(tf.gradients(operator(frozen, point), point, u)[0])
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(point)
            image = operator(frozen, point)
        return tf.stop_gradient(tape.gradient(image, point, u))

    u, v = iterate(Linear(apply, adjoint), u, v, how)
    sigma = tf.reduce_sum(u * operator(wide, v))
    return tf.cast(wide / or_one(sigma), weight.dtype), sigma, sigma, u, v
