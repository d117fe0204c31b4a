"""Softmax over each row of a ragged batch."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.softmax import softmax


@no_autograph
def sequence_softmax(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """For each feature, `exp(x) / sum(exp(x))` over the steps of each innermost row.

    Args:
        x: `[rows, (steps), features...]`, `[rows, (steps)]`, or nested rows.

    Returns:
        The shape of `x`.

    >>> tfops.raw.sequence_softmax(tf.ragged.constant([[3.0, 3.0], [], [7.0]])).to_list()
    [[0.5, 0.5], [], [1.0]]
    """
    single = checks.ragged("x", x).flat_values.shape.rank == 1
    x = checks.floats("x", x) if single else checks.ragged_batch("x", x)
    return x.with_flat_values(softmax(x))
