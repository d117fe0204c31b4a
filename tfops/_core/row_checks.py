"""Checks on the values of each row, whose errors name the first row at fault."""

import math

import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import first_of, on_host
from tfops._core.rows import spread


@on_host
def require_none(
    result: tf.Tensor, wrong: tf.Tensor, message: str, *details: tf.Tensor
) -> tf.Tensor:
    """Raise for the first `wrong` entry, with its entry of each of `details`."""
    first = first_of(wrong)
    fine = tf.equal(first, tf.size(wrong))
    return checks.require(result, fine, message, *(spread(x, first) for x in details))


def require_rows(
    result: tf.Tensor, wrong: tf.Tensor, message: str, *details: tf.Tensor
) -> tf.Tensor:
    """`require_none` with one flag for each row. The row's index fills `message`'s first field."""
    return require_none(
        result, wrong, message, on_host(lambda: tf.range(tf.size(wrong)))(), *details
    )


def spoiled_if(wrong: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Make `x` NaN if anything is `wrong`, but only under a caller's XLA, which drops checks."""
    if not (mode.current().inside_xla and x.dtype.is_floating):
        return x
    return x + tf.cast(tf.where(tf.reduce_any(wrong), math.nan, 0.0), x.dtype)
