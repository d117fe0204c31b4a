"""Dividing a weight by the norm of a linear operator that it scales, such as a convolution.

Farnia, Zhang and Tse, "Generalizable Adversarial Training via Spectral Normalization", 2019,
arXiv:1811.07457. The operator is the caller's code, so it runs plain and under plain autodiff.
"""

from collections.abc import Callable

import tensorflow as tf

from tfops._ops.spectral.power_iteration import Iteration, iterate
from tfops._ops.spectral.vectors import Linear, or_one

Operator = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def normalise(
    weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, operator: Operator, how: Iteration
) -> tuple[tf.Tensor, ...]:
    """The results of `matrix.normalise`. `operator` maps flat vectors."""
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
