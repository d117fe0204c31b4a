"""Grouping the steps of each row into inner rows."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host
from tfops._core.rows import innermost_splits, with_innermost
from tfops._core.tracing import no_autograph
from tfops._ops.picking import check_ids, nest


@no_autograph
def sequence_nest(x: tf.RaggedTensor, ids: tf.RaggedTensor) -> tf.RaggedTensor:
    """Nest each innermost row, so that its inner row `i` holds the steps with the id `i`.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        ids: An integer for each step. Ids must not decrease within a row. A skipped id makes an
            empty inner row, and a step with -1 is dropped. An id must not come again after a -1.

    Returns:
        `[rows, (last id + 1), (steps), ...]`.

    >>> x, ids = tf.ragged.constant([[1, 2, 3, 4]]), tf.ragged.constant([[-1, 0, 0, 2]])
    >>> tfops.raw.sequence_nest(x, ids).to_list()
    [[[2, 3], [], [4]]]
    """
    check_ids("ids", ids)
    ids = check_ids("ids", checks.same_steps("ids", ids, checks.ragged("x", x), "`x`"))
    values, outer, inner = nest(x.flat_values, innermost_splits(x), ids)
    inner = on_host(tf.cast)(inner, x.row_splits.dtype)
    return with_innermost(x, tf.RaggedTensor.from_row_splits(values, inner, validate=False), outer)
