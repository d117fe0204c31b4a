"""Group normalisation (Wu and He, 2018, arXiv:1803.08494) with the statistics of each row."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import with_shape
from tfops._core.op import Op
from tfops._core.precision import widened
from tfops._core.rows import as_matrix, over_rows, row_of, with_features
from tfops._ops.bias import add_bias
from tfops._ops.expand import to_steps
from tfops._ops.pool import pool_rows

# Below this, the rounding error of a mean could pass for the spread of a row of equal values. So
# the mean is taken off a second time.
SMALL_EPSILON = 1e-6


def count_groups(groups: Any, channels: int) -> int:
    count = channels if checks.integer("groups", groups, -1) == -1 else int(groups)
    if not count or channels % count:
        raise ValueError(
            f"`groups` must divide the channels, or be -1. "
            f"Received: groups={groups} for {channels} channels"
        )
    return count


@over_rows
def normalise(
    x: tf.Tensor,
    splits: tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    *,
    groups: int,
    epsilon: float,
) -> tf.Tensor:
    """Any axes between the steps and the channels count towards the statistics too."""
    values, row = widened(as_matrix(x)), row_of(splits, tf.shape(x)[0])
    shape = (values.shape[1] // x.shape[-1], groups, x.shape[-1] // groups)
    gamma, beta = (
        tf.tile(widened(y), shape[:1]) if shape[0] > 1 else widened(y) for y in (gamma, beta)
    )

    def mean(y: tf.Tensor) -> tf.Tensor:
        y = pool_rows(y, splits, pool_type="mean", pad_value="0.0")
        return Op(_group_means, lambda g, _, shape: _group_means(g, shape=shape))(y, shape=shape)

    centred = values - to_steps(mean(values), splits, row)
    if epsilon < SMALL_EPSILON:
        centred -= to_steps(mean(centred), splits, row)
    # Under two accumulators, TensorFlow would reuse the derivative of `x * x` for the next product.
    # The identity prevents that, and leaves converters the same ops.
    scale = tf.math.rsqrt(mean(centred * tf.identity(centred)) + epsilon) * gamma
    y = add_bias(centred * to_steps(scale, splits, row), beta)
    return with_features(tf.cast(y, x.dtype), x)


def _group_means(x: tf.Tensor, *, shape: tuple[int, int, int]) -> tf.Tensor:
    """Give each entry the mean of its group. This linear map is its own transpose."""
    means = tf.reduce_mean(tf.reshape(x, [-1, *shape]), [1, 3], keepdims=True)
    return with_shape(tf.reshape(tf.tile(means, [1, shape[0], 1, shape[2]]), tf.shape(x)), x.shape)
