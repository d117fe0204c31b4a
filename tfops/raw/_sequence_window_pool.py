"""Pooling over windows of each row of a ragged batch."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.window_pool import POOL_TYPES, check_pool_window, pool_windows


@no_autograph
def sequence_window_pool(
    x: tf.RaggedTensor,
    pool_size: int = 2,
    strides: int | None = None,
    padding: str = "valid",
    *,
    pool_type: str = "max",
) -> tf.RaggedTensor:
    """Keras's `MaxPooling1D` or `AveragePooling1D` on each innermost row alone.

    Args:
        x: `[rows, (steps), features...]`, or nested rows.
        pool_size: The number of steps in a window.
        strides: The distance between windows, which is `pool_size` by default.
        padding: `"valid"` drops the windows that overrun a row. `"same"` keeps `ceil(steps /
            strides)` windows, centred, and pools the steps of each that lie inside the row.
        pool_type: `"max"`, or `"average"` or `"mean"`. The first of equal maxima gets the gradient,
            and a NaN counts as the largest value.

    Returns:
        `[rows, (windows), features...]`.

    >>> x = tf.ragged.constant([[[1.0], [3.0], [2.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_window_pool(x, 2, padding="same").to_list()
    [[[3.0], [2.0]], [[5.0]]]
    """
    x = checks.ragged_batch("x", x)
    window = check_pool_window(pool_size, strides, padding)
    checks.choice("pool_type", pool_type, POOL_TYPES)
    return pool_windows(x, window=window, pool_type=pool_type)
