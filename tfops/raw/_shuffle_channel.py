"""The channel shuffle of Zhang et al., "ShuffleNet", 2018, arXiv:1707.01083."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.kernel import kernel
from tfops._core.op import Op, one_call
from tfops._core.room import ragged_op

DATA_FORMATS = ("channels_first", "channels_last")


@ragged_op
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


def shuffle(x: tf.Tensor, group: int, axis: int) -> tf.Tensor:
    if group in (1, x.shape[axis]) or x.shape[axis] == 0:
        return x
    last = axis == x.shape.rank - 1 and x.dtype in checks.FLOATS
    return _shuffle_last(x, group=group) if last else _shuffle_planes(x, group=group, axis=axis)


def _shuffle_planes(x: tf.Tensor, *, group: int, axis: int) -> tf.Tensor:
    """A gather of whole planes only copies them, which leaves nothing for a kernel to improve."""

    def permute(x: tf.Tensor, group: int) -> tf.Tensor:
        order = np.arange(x.shape[axis], dtype="int32").reshape(group, -1).T.ravel()
        return tf.gather(x, order, axis=axis)

    return Op(lambda x: permute(x, group), lambda g, x: permute(g, x.shape[axis] // group))(x)


@one_call(-1)
def _shuffle_last(x: tf.Tensor, *, group: int) -> tf.Tensor:
    return Op(
        lambda x: _shuffle.on_vectors(x, group=group),
        lambda g, x: _shuffle.on_vectors(g, group=x.shape[-1] // group),
    )(x)


def _transposed(x: tf.Tensor, *, group: int) -> tf.Tensor:
    return tf.transpose(tf.reshape(x, [-1, group, x.shape[1] // group]), [0, 2, 1])


@kernel(pays_on_cpu=True, plain=_transposed)
def _shuffle(x: tf.Tensor, *, group: int) -> tf.Tensor:
    x = _transposed(x, group=group)
    # This changes no bit. A bare transpose goes to a general routine, whereas one that feeds an
    # elementwise op becomes a loop that XLA vectorises for these sizes, and runs as fast as a copy.
    return tf.where(x < 0, -tf.abs(x), x)
