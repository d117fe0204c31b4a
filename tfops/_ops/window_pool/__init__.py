"""Pooling over windows that slide along each row, by two algorithms that agree on every input.

For a maximum, a NaN counts as the largest value, and the first of equals gets the gradient.
"""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.precision import widened
from tfops._core.rows import as_matrix, with_features
from tfops._ops.window import Window, check_window, over_windows, place_window
from tfops._ops.window_pool import gathered, packed

POOL_TYPES = ("max", "average", "mean")


def check_pool_window(pool_size: Any, strides: Any, padding: Any) -> Window:
    strides = pool_size if strides is None else strides
    window = check_window(("pool_size", "strides", "dilation"), pool_size, strides, 1)
    return place_window(window, None, checks.choice("padding", padding, ("valid", "same")))


@over_windows
def pool_windows(x: tf.Tensor, splits: tf.Tensor, *, window: Window, pool_type: str) -> tf.Tensor:
    way = packed if packed.suits(window) else gathered
    op = way.MAX if pool_type == "max" else way.AVERAGE
    pooled = op(widened(as_matrix(x)), layout=(splits,), window=window)
    return with_features(tf.cast(pooled, x.dtype), x)
