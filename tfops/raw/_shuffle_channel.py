"""ShuffleNet's channel shuffle."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops.raw import _checks
from tfops.raw._kernel import kernel, op, with_gradient, xla_enabled
from tfops.raw._ladder import pad_to, round_up, trim_to

DATA_FORMATS = ("channels_first", "channels_last")


@op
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
    group = _checks.integer("group", group, 1)
    _checks.choice("data_format", data_format, DATA_FORMATS)
    if not isinstance(x, tf.RaggedTensor):
        x = _checks.dense("x", x)
    axis = channel_axis(x.shape, "group", group, data_format)
    if isinstance(x, tf.RaggedTensor):
        return x.with_flat_values(shuffle_channel(x.flat_values, group, data_format=data_format))
    if group in (1, x.shape[axis]) or x.shape[axis] == 0:
        return x
    if axis == x.shape.rank - 1 and x.dtype in _checks.FLOATS and xla_enabled():
        return _shuffle_last(x, group)
    # Here a plain gather copies whole planes, which is faster than XLA's.
    return with_gradient(
        lambda x: (_permute(x, group=group, axis=axis), ()),
        lambda g, x: _permute(g, group=x.shape[axis] // group, axis=axis),
        x,
    )


def channel_axis(shape: Any, name: str, group: int, data_format: str) -> int:
    """Check that `group` divides the channels of `shape`, and return their axis."""
    if len(shape) < 2:
        raise ValueError(f"The input `x` must have rank 2 or more. Received: shape {shape}")
    axis = 1 if data_format == "channels_first" else len(shape) - 1
    if shape[axis] is None or shape[axis] % group:
        raise ValueError(
            f"`{name}` must divide the channels, whose number must be known; check `data_format`. "
            f"Received: {name}={group} for {shape[axis]} channels, on axis {axis} of shape {shape} "
            f"with data_format={data_format!r}"
        )
    return axis


def _shuffle_last(x: tf.Tensor, group: int) -> tf.Tensor:
    """Shuffle the last axis with XLA, which is several times faster there."""
    channels = x.shape[-1]

    def compiled(x: tf.Tensor) -> tf.Tensor:
        return with_gradient(
            lambda x: (_shuffle(x, group=group), ()),
            lambda g, _: _shuffle(g, group=channels // group),
            x,
        )

    in_graph = not tf.executing_eagerly()
    if in_graph and x.shape.is_fully_defined():
        return compiled(x)
    # Padding costs a copy unless the length is on the ladder already, as the usual batch sizes are.
    flat = x if in_graph and x.shape[1:].is_fully_defined() else tf.reshape(x, [-1, channels])
    length = tf.shape(flat)[0]
    shuffled = trim_to(compiled(pad_to(flat, round_up(length, smallest=1))), length)
    result = tf.reshape(shuffled, tf.shape(x))
    result.set_shape(x.shape)
    return result


def _permute(x: tf.Tensor, *, group: int, axis: int) -> tf.Tensor:
    order = np.arange(x.shape[axis], dtype="int32").reshape(group, -1).T.ravel()
    return tf.gather(x, order, axis=axis)


@kernel
def _shuffle(x: tf.Tensor, *, group: int) -> tf.Tensor:
    return _permute(x, group=group, axis=x.shape.rank - 1)
