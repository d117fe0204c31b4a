"""Window pooling in which both passes are gathers.

An output gathers its window, and a step gathers the gradients of the `ceil(size / stride)` outputs
whose windows can hold it.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core.indexing import on_host, unless_finite
from tfops._core.kernel import Gather, Source, forward_mode, kernel
from tfops._core.op import Op, Saving
from tfops._core.rows import slots_of
from tfops._ops.window import Window, reads_of_outputs, reads_of_steps

HOW: dict[str, Any] = {"block": 512, "pays_on_gpu": True}


def _max(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    taps = _taps(splits, tf.shape(x)[0], window, repeat_ends=True)
    peaks, winners = _window_max.map([Gather(Source.of(x), taps, 1)], joined=2, **HOW)
    return Saving(peaks, [winners])


def _max_backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, winners: tf.Tensor, *, window: Window
) -> tf.Tensor:
    readers, places = _readers(splits, tf.shape(x)[0], tf.shape(g)[0], window)
    items = [Gather(Source.of(y), readers, 1) for y in (g, winners)]
    return _window_max_gradient.map([*items, tf.cast(places, g.dtype)], **HOW)[0]


def _average(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    """As in Keras, a window that overruns its row counts only the steps inside."""
    taps = _taps(splits, tf.shape(x)[0], window, repeat_ends=False)
    counts = tf.cast(_counts(taps, tf.shape(x)[0]), x.dtype)
    [sums] = _window_sum.map([Gather(Source.of(x), taps, 1)], **HOW)
    return Saving(sums / counts, [counts])


def _average_backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, counts: tf.Tensor, *, window: Window
) -> tf.Tensor:
    readers, _ = _readers(splits, tf.shape(x)[0], tf.shape(g)[0], window)
    return _window_sum.map([Gather(Source.of(g / counts), readers, 1)], **HOW)[0]


MAX, AVERAGE = Op(_max, _max_backward), Op(_average, _average_backward)


@kernel()
def _window_max(windows: tf.Tensor) -> list[tf.Tensor]:
    """The maxima, and the first place in each window that holds its maximum."""
    size, peaks = windows.shape[0], tf.reduce_max(windows, 0)

    def nan_or_zero() -> tf.Tensor:
        """XLA's maximum skips NaN on a CPU, and so may a converter's."""
        return tf.math.log(
            2 * tf.reduce_min(tf.cast(tf.equal(windows, windows), peaks.dtype), 0) - 1
        )

    peaks += unless_finite(windows, nan_or_zero, lambda: tf.zeros_like(peaks))
    # Use `where`, and not a sum with the places. On a CPU, TensorFlow 2.22's XLA keeps the first
    # float range that it has reduced over, and reads past its end for a longer one.
    places = np.arange(size, dtype=windows.dtype.as_numpy_dtype)[:, None, None]
    beaten = tf.equal(windows, windows) & tf.not_equal(windows, peaks)
    candidates = tf.where(beaten, tf.constant(size, windows.dtype), places)
    winners = tf.stop_gradient(tf.reduce_min(candidates, 0))
    if forward_mode():  # where `reduce_max` would share the derivative among equals
        peaks = tf.reduce_sum(tf.where(tf.equal(winners, places), windows, 0), 0)
    return [peaks, winners]


@kernel()
def _window_max_gradient(g: tf.Tensor, winners: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    won = tf.equal(winners, tf.transpose(places)[:, :, None])
    return tf.reduce_sum(tf.where(won, g, tf.zeros_like(g)), 0)


@kernel()
def _window_sum(windows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(windows, 0)


@on_host
def _taps(splits: tf.Tensor, total: tf.Tensor, window: Window, repeat_ends: bool) -> tf.Tensor:
    """`[size, outputs]`: the steps of each window. Outside the row: its nearest step, or zeros.

    With `repeat_ends`, a window that starts before its row is moved up, so that no copy comes
    before the step itself. Size 3 from step -1 then reads the steps 0, 1, 1.
    """
    reads = reads_of_outputs(splits, total, window)
    if not repeat_ends:
        return reads.indices(reads.steps(np.arange(window.size)), total)
    last = tf.minimum(reads.anchor + window.size, reads.length) - 1
    steps = reads._replace(anchor=tf.maximum(reads.anchor, 0)).steps(np.arange(window.size))
    return reads.begin + tf.minimum(steps, last)


@on_host
def _counts(taps: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """The steps in each window, or 1 in a slot of a spare row."""
    return tf.maximum(tf.reduce_sum(tf.cast(taps < total, tf.int32), 0), 1)[:, None]


@on_host
def _readers(
    splits: tf.Tensor, total: tf.Tensor, outputs: tf.Tensor, window: Window
) -> tuple[tf.Tensor, tf.Tensor]:
    """`[readers, steps]` outputs whose windows hold each step, and `[steps, readers]` its places.

    A place counts from the window's first step inside the row.
    """
    reads = reads_of_steps(splits, total, window)
    last = reads._replace(anchor=reads.anchor // window.stride)
    readers = last.steps(-np.arange(-(-window.size // window.stride)))
    places = reads.anchor - readers * window.stride
    indices = reads.indices(tf.where(places < window.size, readers, -1), outputs)
    return indices, tf.transpose(tf.minimum(places, slots_of(splits, total).step))
