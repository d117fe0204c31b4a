"""Convolution for inference, which never holds all of its windows at once.

It lays the rows out in a column. Where the gaps would make that much longer than the steps, as for
short rows under a wide window, it adds up the products of a few taps at a time.
"""

import functools

import tensorflow as tf

from tfops._core.indexing import widened, with_filler, with_shape
from tfops._core.op import Op
from tfops.raw import _column as column
from tfops.raw._conv import native, products
from tfops.raw._conv.gathered import BY_OUTPUTS, slots_read
from tfops.raw._windows import Reads, Window, reads_of_outputs


def _forward(x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, window: Window) -> tf.Tensor:
    *padding, splits = others
    wide, filter, *padding = map(widened, (x, filter, *padding))

    by_taps = functools.partial(_by_taps, wide, filter, padding, splits, window)
    if padding or not column.suits(window):
        slots, wanted = by_taps()
    else:
        # Inside a branch, LiteRT would no longer know the filter for a constant, and would hold
        # every window. So the column always runs, on no steps if it isn't wanted.
        compact = column.is_compact(tf.size(splits) - 1, tf.shape(x)[0], window)
        once = tf.cast(compact, tf.int32)
        found = native.all_slots(wide, filter, splits * once, tf.shape(x)[0] * once, window)
        slots, wanted = tf.cond(compact, lambda: found, by_taps)
    y = tf.gather(slots, tf.reshape(wanted, [-1]))
    return tf.cast(with_shape(y, [None, filter.shape[2]]), x.dtype)


def _by_taps(
    x: tf.Tensor, filter: tf.Tensor, padding: list[tf.Tensor], splits: tf.Tensor, window: Window
) -> tuple[tf.Tensor, tf.Tensor]:
    """As `all_slots`. Each turn gathers about as many values as the input or the output has."""
    total, features, filters = tf.shape(x)[0], x.shape[1], filter.shape[2]
    most = max(filters // features, window.stride)
    taps = max(n for n in range(1, min(most, window.size) + 1) if window.size % n == 0)
    parts = tf.reshape(filter, [window.size // taps, taps, *filter.shape[1:]])
    # One slot is spare, since a loop on empty tensors fails in LiteRT.
    reads = Reads(*map(with_filler, reads_of_outputs(splits, total, window)))
    steps = tf.concat([*padding, x], 0) if padding else with_filler(x)

    def add(turn: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        offsets = (turn * taps + tf.range(taps)) * window.dilation
        windows = tf.gather(steps, slots_read(reads, offsets, total, window, bool(padding)))
        windows = tf.reshape(windows, [-1, taps, features])
        terms = products.of_windows(windows, tf.gather(parts, turn), features // filter.shape[1])
        return turn + 1, with_shape(y + terms, y.shape)

    count = tf.size(reads.anchor)
    first = (0, with_shape(tf.zeros([count, filters], x.dtype), [None, filters]))
    # ONNX Runtime 1.32 fails on a loop inside a branch unless it has `maximum_iterations`.
    _, y = tf.while_loop(lambda *_: True, add, first, None, 1, maximum_iterations=parts.shape[0])
    return y, tf.range(count - 1)


LEAN = Op(_forward, BY_OUTPUTS.backward)
