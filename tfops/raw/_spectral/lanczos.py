"""The leading left singular vector of a large map, by Lanczos's method on `A = M M'`, restarted.

Each round builds an orthonormal basis of `u, Au, A²u...`, and takes the best vector in its span.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core.indexing import TENSOR_FLOAT_32, may_round_products
from tfops.raw._spectral import squaring
from tfops.raw._spectral.vectors import Linear, dot, largest, loop, probe, unit

STEPS = 12
MOST_ROUNDS = 64
# A small residual shows only that `u` is near some singular vector, so a larger value may still be
# hiding behind a crowd of slightly smaller ones. `benchmarks/bound.py` counts such misses.
LEAST_ROUNDS = 3
# A `u` longer than this starts with a smaller share of each direction, so it gets an extra round.
LONG = 1024


def leading(linear: Linear, u: tf.Tensor, tolerance: float) -> tf.Tensor:
    """Go on until the residual puts sigma within `tolerance`, as far as the dtype can tell."""
    noise = 100 * float(np.finfo(u.dtype.as_numpy_dtype).eps)
    # Mix in a vector with a share of every direction, in case the old `u` lacks the leading one.
    fresh = unit(probe(u), u)
    u = unit(u + fresh, fresh)
    scale = largest(linear.adjoint(u))

    def extend(i: tf.Tensor, q: tf.Tensor, basis: tf.Tensor, images: tf.Tensor) -> Any:
        image = linear.apply(linear.adjoint(q) / scale) / scale
        here = tf.cast(tf.equal(tf.range(STEPS)[:, None], i), q.dtype)
        basis, images = basis + here * _as_row(q), images + here * _as_row(image)
        rest = image
        for _ in range(2):  # orthogonalise twice, since once leaves too much rounding error
            rest -= tf.linalg.matvec(basis, tf.linalg.matvec(basis, rest), transpose_a=True)
        # Once the basis spans all that `u` can reach, `rest` is only rounding error.
        size = dot(rest, rest)
        real = size > noise**2 * dot(image, image)
        return i + 1, tf.where(real, rest * tf.math.rsqrt(size), tf.zeros_like(q)), basis, images

    def restart(
        u: tf.Tensor, last: tf.Tensor, owed: tf.Tensor, _: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        empty = _as_row(tf.zeros_like(u)) + tf.zeros([STEPS, 1], u.dtype)
        *_, basis, images = loop(lambda *_: True, extend, (tf.constant(0), u, empty, empty), STEPS)
        within = tf.matmul(basis, images, transpose_b=True)
        best = squaring.leading(squaring.sharpened(within, squaring.rounds_for(tolerance / 10)))
        best = unit(best, best)
        u, image = (tf.linalg.matvec(x, best, transpose_a=True) for x in (basis, images))
        # Some singular value lies within half the residual of the estimate. Ask for a residual well
        # below the tolerance, in case a larger value lies nearby.
        residual = image / dot(u, image) - u
        size = tf.sqrt(dot(residual, residual))
        far = size > max(tolerance / 4, noise)
        # Rounded products stop the residual from falling below their own error.
        if may_round_products(u.dtype):
            far &= (size > TENSOR_FLOAT_32) | (size < last / 2)
        return u, size, owed - 1, tf.reduce_any(far) | (owed > 1)

    least = LEAST_ROUNDS + tf.cast(tf.shape(u)[-1] > LONG, tf.int32)
    start = (u, tf.ones_like(u[..., :1]), least, tf.constant(True))
    return loop(lambda *state: state[-1], restart, start, MOST_ROUNDS)[0]


def _as_row(x: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(x, -2)  # not `x[..., None, :]`, which tf2onnx gets wrong in a loop
