"""The products of a grouped convolution, in which each run of filters reads its own features.

`filter` is `[size, features of a group, filters]`. A filter that is zero outside its groups would
be simpler, but zero times another group's NaN is NaN.
"""

import tensorflow as tf

from tfops._core.kernel import Gather, Items, kernel
from tfops._core.precision import widened
from tfops._core.sums import total

BLOCK = 512  # steps at a time


def apply(windows: Gather, filter: tf.Tensor) -> tf.Tensor:
    return _grouped_conv.map([windows], filter, block=BLOCK)[0]


def gradients(items: Items, filter: tf.Tensor) -> list[tf.Tensor]:
    """`items` are what each step received, `[steps, size, filters]`, and the steps."""
    return _grouped_conv_gradient.map(items, filter, summed=True, block=BLOCK)


@kernel()
def _grouped_conv(windows: tf.Tensor, filter: tf.Tensor) -> tf.Tensor:
    size, width, filters = filter.shape
    groups = windows.shape[2] // width
    if width == 1 and filters == groups:
        return tf.cast(tf.reduce_sum(widened(windows) * widened(filter[:, 0]), 1), filter.dtype)
    by_group = tf.transpose(tf.reshape(filter, [size * width, groups, -1]), [1, 0, 2])
    return _joined(_apart(windows, groups) @ by_group)


@kernel()
def _grouped_conv_gradient(received: tf.Tensor, x: tf.Tensor, filter: tf.Tensor) -> list[tf.Tensor]:
    size, width, filters = filter.shape
    groups = x.shape[1] // width
    if width == 1 and filters == groups:
        received = widened(received)
        d_x = tf.reduce_sum(received * widened(filter[:, 0]), 1)
        d_filter = total(received * widened(x)[:, None])[:, None]
        return [tf.cast(d_x, x.dtype), tf.cast(d_filter, x.dtype)]
    received = _apart(received, groups)
    by_group = tf.transpose(tf.reshape(filter, [size, width, groups, -1]), [2, 1, 0, 3])
    d_x = tf.matmul(received, tf.reshape(by_group, [groups, width, -1]), transpose_b=True)
    d_filter = tf.matmul(_apart(x[:, None], groups), received, transpose_a=True)
    d_filter = tf.transpose(tf.reshape(d_filter, by_group.shape), [2, 1, 0, 3])
    return [_joined(d_x), tf.reshape(d_filter, filter.shape)]


def _apart(x: tf.Tensor, groups: int) -> tf.Tensor:
    """`[steps, taps, groups * width]` as `[groups, steps, taps * width]`."""
    _, taps, channels = x.shape
    x = tf.transpose(tf.reshape(x, [-1, groups, channels // groups]), [1, 0, 2])
    return tf.reshape(x, [groups, -1, taps * channels // groups])


def _joined(x: tf.Tensor) -> tf.Tensor:
    """`[groups, steps, width]` as `[steps, groups * width]`."""
    return tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, x.shape[0] * x.shape[2]])
