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
            It may be ragged, if the number of channels is fixed.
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
    return _shuffled(x, group, axis)


def _shuffled(x: Any, group: int, axis: int) -> tf.Tensor | tf.RaggedTensor:
    if not isinstance(x, tf.RaggedTensor):
        return shuffle(x, group, axis)
    if axis > 1:
        return x.with_values(_shuffled(x.values, group, axis - 1))
    # The channels are rows of one length, so shuffle the places of the values.
    places = tf.reshape(tf.range(x.row_splits[-1]), [x.nrows(), x.shape[1]])
    return x.with_values(tf.gather(x.values, tf.reshape(shuffle(places, group, 1), [-1])))
