"""Convolution over the rows of a ragged batch, and the choice among its designs.

In every design `x` holds the flat values, and `filter` is `[size, features of a group, filters]`.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.kernel import on_cpu
from tfops._ops import column
from tfops._ops.conv.gathered import BY_OUTPUTS, BY_STEPS
from tfops._ops.conv.native import in_column
from tfops._ops.conv.sparse import skipping_zeros
from tfops._ops.window import Window, over_windows

NARROW = 24  # features


def group_width(groups: Any, channels: int, what: str) -> int:
    """How many of the `channels` each group has."""
    if channels % checks.integer("groups", groups, 1):
        raise ValueError(f"`groups` must divide {what}. Received: groups={groups} for {channels}")
    return channels // int(groups)


def design(
    window: Window,
    features: int,
    filters: int,
    groups: int,
    has_padding_data: bool,
    mostly_zero: bool,
) -> Callable[..., tf.Tensor]:
    """The fastest design for these sizes. The numbers were measured with `benchmarks/sweep.py`."""
    if has_padding_data:
        return BY_OUTPUTS
    # `BY_STEPS` multiplies every step by every tap. A stride wastes part of that work, and so does
    # a long "valid" window, which may leave a row with far fewer outputs than steps.
    few_filters = window.stride * filters <= 2 * features
    little_waste = (window.stride - 1) * filters <= 32 * groups
    long_valid = window.rule == "valid" and window.span > 16
    gathered = BY_STEPS if few_filters and little_waste and not long_valid else BY_OUTPUTS
    if mostly_zero and groups == 1 and features > NARROW and on_cpu():
        return skipping_zeros(gathered)
    # A gather is slow on narrow steps, so long windows of them are better left where they lie.
    narrow = features <= NARROW and window.size >= 7 and filters <= 128 and window.dilation == 1
    native = narrow if groups == 1 else groups == features
    return in_column if native and column.suits(window) else gathered


def convolve_rows(
    x: tf.Tensor,
    splits: tf.Tensor,
    filter: tf.Tensor,
    *padding: tf.Tensor,
    window: Window,
    mostly_zero_gradient: bool = False,
) -> tf.Tensor:
    """`filter` is `[size * features of a group, filters]`, and `padding` is trainable, if given."""
    features, width, filters = x.shape[1], filter.shape[0] // window.size, filter.shape[1]
    op = design(window, features, filters, features // width, bool(padding), mostly_zero_gradient)
    filter = tf.reshape(filter, [window.size, width, filters])
    return op(x, filter, *padding, layout=(splits,), window=window)


convolve = over_windows(convolve_rows)
