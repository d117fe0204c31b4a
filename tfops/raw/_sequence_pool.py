"""Pooling each row of a ragged batch."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import with_innermost
from tfops._core.tracing import no_autograph
from tfops._ops.pool import POOL_TYPES, pool


@no_autograph
def sequence_pool(
    x: tf.RaggedTensor, pool_type: str, *, pad_value: float = 0.0
) -> tf.Tensor | tf.RaggedTensor:
    """Reduce each innermost row of a ragged batch to one step.

    Args:
        x: `[rows, (steps), features...]`, or nested rows: `[rows, (sentences), (steps), ...]`.
        pool_type: `"sum"`, `"average"` or `"mean"`, `"sqrt"` (the sum over the root of the length),
            `"max"`, `"first"` or `"last"`. Steps that tie for the maximum share its gradient.
        pad_value: The result for an empty row.

    Returns:
        `x` without its innermost ragged axis.

    >>> x = tf.ragged.constant([[[1.0], [3.0]], [], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_pool(x, "average").numpy().tolist()
    [[2.0], [0.0], [5.0]]
    """
    x = checks.ragged_batch("x", x)
    checks.choice("pool_type", pool_type, POOL_TYPES)
    pooled = pool(x, pool_type=pool_type, pad_value=repr(checks.number("pad_value", pad_value)))
    return with_innermost(x, pooled, None)
