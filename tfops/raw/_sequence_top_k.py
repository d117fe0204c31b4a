"""k-max pooling of each row of a ragged batch."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import with_innermost
from tfops._core.tracing import no_autograph
from tfops._ops.top_k import MAX_K, top_k


@no_autograph
def sequence_top_k(
    x: tf.RaggedTensor, k: int, *, pad_value: float = 0.0
) -> tf.Tensor | tf.RaggedTensor:
    """For each feature, keep the `k` largest values of each innermost row, in their own order.

    This is the k-max pooling of Kalchbrenner et al. (arXiv:1404.2188). The earlier of equals wins,
    and a NaN counts as infinity.

    Args:
        x: `[rows, (steps), features...]`, or nested rows.
        k: How many values to keep.
        pad_value: What follows the values of a row with fewer than `k` steps.

    Returns:
        `[rows, k, features...]`.

    >>> x = tf.ragged.constant([[[2.0], [1.0], [3.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_top_k(x, 2).numpy().tolist()
    [[[2.0], [3.0]], [[5.0], [0.0]]]
    """
    x = checks.ragged_batch("x", x)
    k, pad_value = checks.integer("k", k, 1, MAX_K), checks.number("pad_value", pad_value)
    return with_innermost(x, top_k(x, k=k, pad_value=repr(pad_value)), None)
