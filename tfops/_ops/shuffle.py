"""The channel shuffle of Zhang et al., "ShuffleNet", 2018, arXiv:1707.01083."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.kernel import kernel
from tfops._core.op import Op

DATA_FORMATS = ("channels_first", "channels_last")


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
    channels = x.shape[axis]
    if group in (1, channels) or channels == 0:
        return x
    inverse = channels // group
    if axis == x.shape.rank - 1 and x.dtype in checks.FLOATS:
        op = Op(lambda x: _shuffle(x, group=group), lambda g, _: _shuffle(g, group=inverse))
        return op.on_last_axis(x)
    # A gather of whole planes only copies them, which leaves nothing for a kernel to fuse.
    return Op(lambda x: _permute(x, group, axis), lambda g, _: _permute(g, inverse, axis))(x)


def _permute(x: tf.Tensor, group: int, axis: int) -> tf.Tensor:
    order = np.arange(x.shape[axis], dtype="int32").reshape(group, -1).T.ravel()
    return tf.gather(x, order, axis=axis)


@kernel
def _shuffle(x: tf.Tensor, *, group: int) -> tf.Tensor:
    return _permute(x, group, x.shape.rank - 1)
