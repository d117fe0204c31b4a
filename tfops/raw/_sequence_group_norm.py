"""Group normalisation of each row of a ragged batch."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.precision import accumulator
from tfops._core.tracing import no_autograph
from tfops._ops.group_norm import count_groups, normalise


@no_autograph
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
        value = checks.weights(name, value, wide if value.dtype == wide else x.dtype)
        if value.shape != [channels]:
            raise ValueError(
                f"`{name}` must have shape [channels], here [{channels}]. "
                f"Received: shape {value.shape}"
            )
        return value

    weights = (vector("gamma", gamma, 1.0), vector("beta", beta, 0.0))
    epsilon = checks.magnitude("epsilon", epsilon, allow_zero=False)
    return x.with_flat_values(
        normalise(x, *weights, groups=count_groups(groups, channels), epsilon=epsilon)
    )
