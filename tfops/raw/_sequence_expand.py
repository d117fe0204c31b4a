"""Repeating a row's vector at each of its steps."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import outer_rows
from tfops._core.tracing import no_autograph
from tfops._ops.expand import expand


@no_autograph
def sequence_expand(x: Any, y: tf.RaggedTensor) -> tf.RaggedTensor:
    """Repeat each entry of `x` at every step of its row of `y`.

    Args:
        x: `[rows, features...]`, of any dtype. For nested `y`, it is ragged as a pool of `y` is.
        y: `[rows, (steps), ...]`, or nested rows. Its values aren't read.

    Returns:
        `[rows, (steps), features...]`.

    >>> tfops.raw.sequence_expand([1.0, 2.0, 3.0], tf.ragged.constant([[7, 7], [], [7]])).to_list()
    [[1.0, 1.0], [], [3.0]]
    """
    if checks.ragged("y", y).ragged_rank > 1:
        outer = outer_rows(y)
        return expand(checks.same_steps("x", x, outer, "the outer rows of `y`").flat_values, y)
    x = checks.dense("x", x)
    if not x.shape.rank:
        raise ValueError(f"`x` must have shape [rows, features...]. Received: shape {x.shape}")
    return expand(x, y)
