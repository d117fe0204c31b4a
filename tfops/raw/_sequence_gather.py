"""Picking steps of each row by index."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import innermost_splits, same_outer_rows
from tfops._core.tracing import no_autograph
from tfops._ops.picking import check_ids, gather_rows


@no_autograph
def sequence_gather(x: tf.RaggedTensor, indices: tf.RaggedTensor) -> tf.RaggedTensor:
    """Step `j` of each row is step `indices[j]` of the same row of `x`.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        indices: `[rows, (picks)]` integers, nested as `x` is. -1 gives zeros, and any other index
            outside its row is an error.

    Returns:
        `[rows, (picks), ...]`.

    >>> x, indices = tf.ragged.constant([[5, 6], [7]]), tf.ragged.constant([[1, -1, 0], [0]])
    >>> tfops.raw.sequence_gather(x, indices).to_list()
    [[6, 0, 5], [7]]
    """
    values = check_ids("indices", indices)
    own = innermost_splits(same_outer_rows("indices", indices, checks.ragged("x", x)))
    return indices.with_flat_values(gather_rows(x.flat_values, innermost_splits(x), values, own))
