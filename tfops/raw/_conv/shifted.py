"""Depthwise convolution as a sum of shifted copies of the flat values, for XLA.

On a CPU, XLA takes many times as long over gathered windows. The taps are a loop: if they were
written out, XLA would work out the layer's input again for each.
"""

from collections.abc import Callable

import tensorflow as tf

from tfops._core.indexing import widened, with_shape
from tfops._core.op import Op
from tfops._core.room import where_real
from tfops._core.rows import slots_of
from tfops.raw._windows import Window

MOST_REACH = 1024  # the values are padded by the window's reach


def suits(window: Window) -> bool:
    return window.keeps_lengths and max(window.up, window.down) <= MOST_REACH


def _forward(x: tf.Tensor, filter: tf.Tensor, splits: tf.Tensor, *, window: Window) -> tf.Tensor:
    return _convolved(_shifts(x, splits, window, 1), x, filter, window)


def _backward(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, splits: tf.Tensor, *, window: Window
) -> list[tf.Tensor]:
    steps, wide, taps = _shifts(x, splits, window, 1), widened(g), tf.range(window.size)

    def add_tap(k: tf.Tensor, sums: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(taps, k)[:, None, None], tf.reduce_sum(steps(k) * wide, 0), sums)

    d_filter = _over_taps(add_tap, tf.zeros(filter.shape, wide.dtype), window)
    return [
        _convolved(_shifts(g, splits, window, -1), x, filter, window),
        tf.cast(d_filter, x.dtype),
    ]


BY_SHIFTS = Op(_forward, _backward)


def _shifts(
    x: tf.Tensor, splits: tf.Tensor, window: Window, direction: int
) -> Callable[[tf.Tensor], tf.Tensor]:
    """For a tap: the step that each slot reads, or with a `direction` of -1, is read by."""
    slots, reach = slots_of(splits, tf.shape(x)[0]), max(window.up, window.down)
    padded, shape = tf.pad(widened(x), [[reach, reach], [0, 0]]), tf.shape(x)

    def shifted(k: tf.Tensor) -> tf.Tensor:
        offset = direction * (window.start + k * window.dilation)
        moved = with_shape(tf.slice(padded, [reach + offset, 0], shape), x.shape)
        return where_real((slots.step + offset >= 0) & (slots.step + offset < slots.length), moved)

    return shifted


def _convolved(
    shifted: Callable[[tf.Tensor], tf.Tensor], like: tf.Tensor, filter: tf.Tensor, window: Window
) -> tf.Tensor:
    taps, zeros = widened(filter), tf.zeros_like(widened(like))
    sums = _over_taps(lambda k, y: y + shifted(k) * tf.gather(taps, k), zeros, window)
    return tf.cast(sums, like.dtype)


def _over_taps(step: Callable[..., tf.Tensor], first: tf.Tensor, window: Window) -> tf.Tensor:
    def body(k: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return k + 1, with_shape(step(k, y), first.shape)

    return tf.while_loop(lambda *_: True, body, (0, first), maximum_iterations=window.size)[1]
