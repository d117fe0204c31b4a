"""Numbering the steps of each row."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.expand import positions


@no_autograph
def sequence_positions(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """Each step's place in its innermost row, from 0.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype. Its values aren't read.

    Returns:
        `[rows, (steps)]`, int32.

    >>> tfops.raw.sequence_positions(tf.ragged.constant([["a", "b"], [], ["c"]])).to_list()
    [[0, 1], [], [0]]
    """
    return checks.ragged("x", x).with_flat_values(positions(x))
