"""Group normalisation (Wu and He, 2018, arXiv:1803.08494) with the statistics of each row."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import accumulator, widened, with_shape
from tfops._core.op import Op
from tfops._core.room import ragged_op
from tfops._core.rows import as_matrix, over_rows, row_of, with_features
from tfops._core.sums import add_bias
from tfops.raw._sequence_expand import to_steps
from tfops.raw._sequence_pool import pool_rows

# Below this, the rounding error of a mean could pass for the spread of a row of equal values. So
# the mean is taken off a second time.
SMALL_EPSILON = 1e-6


@ragged_op
def sequence_group_norm(
    x: tf.RaggedTensor,
    gamma: Any = None,
    beta: Any = None,
    *,
    groups: int = 32,
    epsilon: float = 1e-3,
) -> tf.RaggedTensor:
    """Keras's `GroupNormalization` on each innermost row alone.

    The result is `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with a mean and a variance
    for each row and each group of channels.

    Args:
        x: `[rows, (steps), ..., channels]`, or nested rows.
        gamma, beta: `[channels]`, or None. If `x` is in half precision, they may be float32.
        groups: The number of groups of channels. -1 makes each channel a group: instance norm.
        epsilon: Added to each variance.

    Returns:
        The shape of `x`.

    >>> x = tf.ragged.constant([[[1.0], [3.0]], [[7.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_group_norm(x, groups=1, epsilon=3).to_list()
    [[[-0.5], [0.5]], [[0.0]]]
    """
    x = checks.ragged_batch("x", x)
    channels, wide = x.shape[-1], accumulator(x.dtype)

    def vector(name: str, value: Any, default: float) -> tf.Tensor:
        value = checks.dense(name, [default] * channels if value is None else value, wide)
        dtype = wide if value.dtype == wide else x.dtype
        return checks.shaped(name, value, dtype, [channels], "[channels]")

    weights = (vector("gamma", gamma, 1.0), vector("beta", beta, 0.0))
    epsilon = checks.magnitude("epsilon", epsilon, allow_zero=False)
    return x.with_flat_values(
        normalise(x, *weights, groups=count_groups(groups, channels), epsilon=epsilon)
    )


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
    scale = tf.math.rsqrt(mean(centred * centred) + epsilon) * gamma
    y = add_bias(centred * to_steps(scale, splits, row), beta)
    return with_features(tf.cast(y, x.dtype), x)


def _group_means(x: tf.Tensor, *, shape: tuple[int, int, int]) -> tf.Tensor:
    """Give each entry the mean of its group. This linear map is its own transpose."""
    means = tf.reduce_mean(tf.reshape(x, [-1, *shape]), [1, 3], keepdims=True)
    return with_shape(tf.reshape(tf.tile(means, [1, shape[0], 1, shape[2]]), tf.shape(x)), x.shape)
