"""Repeating each step of a ragged batch."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.upsample import repeat
from tfops._ops.window import MAX_REACH


@no_autograph
def sequence_up_sampling(
    x: tf.RaggedTensor, size: int = 2, like: tf.RaggedTensor | None = None
) -> tf.RaggedTensor:
    """Keras's `UpSampling1D` on each innermost row alone.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        size: How many times each step is repeated.
        like: As for `sequence_conv_transpose`.

    Returns:
        `[rows, (steps * size), ...]`, or the rows of `like`.

    >>> x, like = tf.ragged.constant([[1, 2], [3]]), tf.ragged.constant([[0, 0, 0], [0, 0]])
    >>> tfops.raw.sequence_up_sampling(x, 2, like).to_list()
    [[1, 1, 2], [3, 3]]
    """
    size = checks.integer("size", size, 1, MAX_REACH)
    return repeat(checks.ragged("x", x), like, size)
