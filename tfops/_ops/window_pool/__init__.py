"""Pooling over windows that slide along each row."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.precision import widened
from tfops._core.rows import (
    as_matrix,
    checked_splits,
    innermost_splits,
    with_features,
    with_innermost,
)
from tfops._core.tracing import one_call
from tfops._ops.window import Window, check_window, output_splits, place_window
from tfops._ops.window_pool import gathered, packed

POOL_TYPES = ("max", "average", "mean")


def check_pool_window(pool_size: Any, strides: Any, padding: Any) -> Window:
    strides = pool_size if strides is None else strides
    window = check_window(("pool_size", "strides", "dilation"), pool_size, strides, 1)
    return place_window(window, None, checks.choice("padding", padding, ("valid", "same")))


def pool_windows(x: tf.RaggedTensor, window: Window, pool_type: str) -> tf.RaggedTensor:
    values, splits = _pool(x.flat_values, innermost_splits(x), window=window, pool_type=pool_type)
    return x.with_flat_values(values) if window.keeps_lengths else with_innermost(x, values, splits)


@one_call(1, 1)
def _pool(
    x: tf.Tensor, splits: tf.Tensor, *, window: Window, pool_type: str
) -> tuple[tf.Tensor, tf.Tensor]:
    splits = checked_splits("x", x, splits)
    way = packed if packed.suits(window) else gathered
    op = way.MAX if pool_type == "max" else way.AVERAGE
    pooled = op(widened(as_matrix(x)), layout=(splits,), window=window)
    return with_features(tf.cast(pooled, x.dtype), x), output_splits(splits, window)
