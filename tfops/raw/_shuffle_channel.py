"""ShuffleNet's channel shuffle."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.shuffle import DATA_FORMATS, channel_axis, shuffle


@no_autograph
def shuffle_channel(
    x: Any, group: int = 1, *, data_format: str = "channels_first"
) -> tf.Tensor | tf.RaggedTensor:
    """Read the channels as `[group, channels / group]`, transpose them and flatten them.

    Args:
        x: `[batch, channels, ...]` or `[batch, ..., channels]`, of any dtype and of rank 2 or more.
            With its channels last it may be ragged.
        group: The number of groups. It must divide the channels.
        data_format: `"channels_first"` or `"channels_last"`.

    Returns:
        A tensor shaped like `x`.

    >>> tfops.raw.shuffle_channel([[0, 1, 2, 3, 4, 5]], group=2).numpy()
    array([[0, 3, 1, 4, 2, 5]], dtype=int32)
    """
    group = checks.integer("group", group, 1)
    checks.choice("data_format", data_format, DATA_FORMATS)
    if not isinstance(x, tf.RaggedTensor):
        x = checks.dense("x", x)
    axis = channel_axis(x.shape, "group", group, data_format)
    if isinstance(x, tf.RaggedTensor):
        return x.with_flat_values(shuffle_channel(x.flat_values, group, data_format=data_format))
    return shuffle(x, group, axis)
