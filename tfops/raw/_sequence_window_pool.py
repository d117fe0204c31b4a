"""Pooling over windows that slide along each row, by two algorithms that agree on every input.

For a maximum, a NaN counts as the largest value, and the first of equals gets the gradient.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import corrected, is_finite, on_host, shortcut, take, widened
from tfops._core.kernel import Gather, kernel
from tfops._core.op import Op, Saving
from tfops._core.room import has_room, ragged_op
from tfops._core.rows import as_matrix, slots_of, with_features
from tfops.raw import _column as column
from tfops.raw._column import Layout, laid_out, picked, to_steps
from tfops.raw._windows import (
    Window,
    check_window,
    over_windows,
    place_window,
    reads_of_outputs,
    reads_of_steps,
)

POOL_TYPES = ("max", "average", "mean")
GAP, MINUS_INFINITY, LOWEST, OTHER, NAN = range(5)  # the classes of values, in rising order
HOW: dict[str, Any] = {"block": 512, "pays_on_gpu": True}


@ragged_op
def sequence_window_pool(
    x: tf.RaggedTensor,
    pool_size: int = 2,
    strides: int | None = None,
    padding: str = "valid",
    *,
    pool_type: str = "max",
) -> tf.RaggedTensor:
    """Keras's `MaxPooling1D` or `AveragePooling1D` on each innermost row alone.

    Args:
        x: `[rows, (steps), features...]`, or nested rows.
        pool_size: The number of steps in a window.
        strides: The distance between windows, which is `pool_size` by default.
        padding: `"valid"` drops the windows that overrun a row. `"same"` keeps `ceil(steps /
            strides)` windows, centred, and pools the steps of each that lie inside the row.
        pool_type: `"max"`, or `"average"` or `"mean"`. The first of equal maxima gets the gradient,
            and a NaN counts as the largest value.

    Returns:
        `[rows, (windows), features...]`.

    >>> x = tf.ragged.constant([[[1.0], [3.0], [2.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_window_pool(x, 2, padding="same").to_list()
    [[[3.0], [2.0]], [[5.0]]]
    """
    x = checks.ragged_batch("x", x)
    window = check_pool_window(pool_size, strides, padding)
    checks.choice("pool_type", pool_type, POOL_TYPES)
    return pool_windows(x, window=window, pool_type=pool_type)


def check_pool_window(pool_size: Any, strides: Any, padding: Any) -> Window:
    strides = pool_size if strides is None else strides
    window = check_window(("pool_size", "strides", "dilation"), pool_size, strides, 1)
    return place_window(window, None, checks.choice("padding", padding, ("valid", "same")))


def design(window: Window, pool_type: str) -> Op:
    now = mode.current()
    if column.suits(window) and now.cpu_only:
        return _COLUMN_MAX if pool_type == "max" else _COLUMN_AVERAGE
    wide = window.size > 2 * window.stride  # gathers would hold every window at once
    if column.suits(window) and wide and now.convertible and not now.gpu:
        return _CONVERTIBLE_COLUMN_MAX if pool_type == "max" else _COLUMN_AVERAGE
    return _GATHERED_MAX if pool_type == "max" else _GATHERED_AVERAGE


@over_windows
def pool_windows(x: tf.Tensor, splits: tf.Tensor, *, window: Window, pool_type: str) -> tf.Tensor:
    pooled = design(window, pool_type)(widened(as_matrix(x)), layout=(splits,), window=window)
    return with_features(tf.cast(pooled, x.dtype), x)


# Window pooling by TensorFlow's own op, on the rows laid out in a column.
#
# That op is all the arithmetic, so there is nothing for XLA to fuse, and this has no kernel.


def _options(window: Window) -> dict[str, Any]:
    sizes = {"ksize": [1, 1, window.size, 1], "strides": [1, 1, window.stride, 1]}
    return {**sizes, "padding": "VALID"}


def _column_max(
    x: tf.Tensor, splits: tf.Tensor, *, window: Window, finite_gaps: bool = False
) -> Saving:
    """Gaps of -inf would ruin the range of a quantised tensor."""
    gap: Any = 0 if window.rule == "valid" else -math.inf  # no valid window reads one
    if finite_gaps and gap:
        lowest = tf.reduce_min(tf.where(tf.equal(x, x), tf.stop_gradient(x), 0))
        gap = 2 * tf.minimum(lowest, 0) - 1e-30
    layout = column.layout_of(splits, tf.shape(x)[0], window=window)
    cells = laid_out(x, layout.step_of_cell, window, gap)
    slots = tf.raw_ops.MaxPool(input=cells, **_options(window))
    # Doubling turns the lowest finite number, which TensorFlow's op also mistakes, into -inf.
    ordinary = is_finite(tf.reduce_sum(x) * 2)

    def with_extremes() -> tf.Tensor:
        _, best = _classes(tf.stop_gradient(x), layout, window)
        nan, lowest = (tf.constant(value, x.dtype) for value in (math.nan, -math.inf))
        return tf.where(best == NAN, nan, tf.where(best == MINUS_INFINITY, lowest, slots))

    peaks = shortcut(ordinary, lambda: slots, with_extremes)
    return Saving(picked(peaks, layout.slot_of_output), [cells, slots, layout, ordinary])


def _classes(x: tf.Tensor, layout: Layout, window: Window) -> tuple[tf.Tensor, tf.Tensor]:
    """The class of each cell, and the highest in each window.

    TensorFlow's op may skip NaN, and can't tell a gap from -inf or from the lowest finite number.
    So where a window's maximum is one of those, it pools these classes in place of the values.
    """
    above = [x > -math.inf, x > x.dtype.min]
    classes = tf.where(x == x, MINUS_INFINITY + sum(tf.cast(y, tf.int32) for y in above), NAN)
    cells = laid_out(tf.cast(classes, x.dtype), layout.step_of_cell, window, GAP)
    return cells, tf.raw_ops.MaxPool(input=cells, **_options(window))


def _column_max_backward(
    g: tf.Tensor, x: tf.Tensor, _: tf.Tensor, *saved: Any, window: Window
) -> Any:
    cells, slots, layout, ordinary = saved
    g = laid_out(g, layout.output_of_slot, window)

    def to_winners(cells: tf.Tensor, slots: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.MaxPoolGrad(
            orig_input=cells, orig_output=slots, grad=g, **_options(window)
        )

    # Outside the `cond`, where oneDNN can reuse the winners that its forward pass found.
    d_cells = to_winners(cells, slots, g)

    def with_extremes() -> tf.Tensor:
        classes, best = _classes(tf.stop_gradient(x), layout, window)
        zero = tf.zeros([], g.dtype)
        by_value = to_winners(cells, slots, tf.where(best == OTHER, g, zero))
        return by_value + to_winners(classes, best, tf.where(best == OTHER, zero, g))

    found = shortcut(ordinary, lambda: d_cells, with_extremes)
    return to_steps(found, layout, window)


def _column_average(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    layout = column.layout_of(splits, tf.shape(x)[0], window=window)
    slots = tf.raw_ops.AvgPool(value=laid_out(x, layout.step_of_cell, window), **_options(window))
    return Saving(_over_real(picked(slots, layout.slot_of_output), layout, window), [layout])


def _column_average_backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, layout: Layout, *, window: Window
) -> tf.Tensor:
    g = laid_out(_over_real(g, layout, window), layout.output_of_slot, window)
    shape = [*column.image_shape(layout.step_of_cell, window), x.shape[1]]
    d_cells = tf.raw_ops.AvgPoolGrad(orig_input_shape=shape, grad=g, **_options(window))
    return to_steps(d_cells, layout, window)


def _over_real(y: tf.Tensor, layout: Layout, window: Window) -> tf.Tensor:
    """Divide each output by the share of its window that lies inside the row."""
    if window.rule == "valid":
        return y
    real = tf.cast(layout.step_of_cell < tf.size(layout.cell_of_step), y.dtype)
    shares = tf.raw_ops.AvgPool(
        value=tf.reshape(real, [*column.image_shape(real, window), 1]), **_options(window)
    )
    return y / picked(shares, layout.slot_of_output)


_COLUMN_MAX = Op(_column_max, _column_max_backward)
_CONVERTIBLE_COLUMN_MAX = Op(functools.partial(_column_max, finite_gaps=True), _column_max_backward)
_COLUMN_AVERAGE = Op(_column_average, _column_average_backward)


# Window pooling in which both passes are gathers.
#
# An output gathers its window, and a step gathers the gradients of the `ceil(size / stride)`
# outputs whose windows can hold it.


def _max(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    taps = _taps(splits, tf.shape(x)[0], window, repeat_ends=True)
    peaks, winners = _window_max.map([Gather(x, taps, 1, not has_room())], joined=2, **HOW)
    return Saving(peaks, [winners])


def _max_by_place(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    """`_max`, with the first of equals picked out. Autodiff would share a maximum among them."""
    _, [winners] = _max(tf.stop_gradient(x), splits, window=window)
    windows = take(x, _taps(splits, tf.shape(x)[0], window, repeat_ends=True))
    won = tf.equal(winners, np.arange(window.size, dtype=x.dtype.as_numpy_dtype)[:, None, None])
    return Saving(tf.reduce_sum(tf.where(won, windows, 0), 0), [winners])


def _max_backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, winners: tf.Tensor, *, window: Window
) -> tf.Tensor:
    readers, places = _readers(splits, tf.shape(x)[0], tf.shape(g)[0], window)
    items = [Gather(y, readers, 1) for y in (g, winners)]
    return _window_max_gradient.map([*items, tf.cast(places, g.dtype)], **HOW)[0]


def _average(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    """As in Keras, a window that overruns its row counts only the steps inside."""
    taps = _taps(splits, tf.shape(x)[0], window, repeat_ends=False)
    counts = tf.cast(_counts(taps, tf.shape(x)[0]), x.dtype)
    [sums] = _window_sum.map([Gather(x, taps, 1, window.rule == "valid" and not has_room())], **HOW)
    return Saving(sums / counts, [counts])


def _average_backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, counts: tf.Tensor, *, window: Window
) -> tf.Tensor:
    readers, _ = _readers(splits, tf.shape(x)[0], tf.shape(g)[0], window)
    return _window_sum.map([Gather(g / counts, readers, 1)], **HOW)[0]


_GATHERED_MAX = Op(_max, _max_backward, _max_by_place)
_GATHERED_AVERAGE = Op(_average, _average_backward)


@kernel()
def _window_max(windows: tf.Tensor) -> list[tf.Tensor]:
    """The maxima, and the first place in each window that holds its maximum."""
    size, peaks = windows.shape[0], tf.reduce_max(windows, 0)

    def nan_or_zero() -> tf.Tensor:
        """XLA's maximum skips NaN on a CPU, and so may a converter's."""
        return tf.math.log(
            2 * tf.reduce_min(tf.cast(tf.equal(windows, windows), peaks.dtype), 0) - 1
        )

    peaks = corrected(peaks, is_finite(windows), nan_or_zero)
    # Use `where`, and not a sum with the places. On a CPU, TensorFlow 2.22's XLA keeps the first
    # float range that it has reduced over, and reads past its end for a longer one.
    places = np.arange(size, dtype=windows.dtype.as_numpy_dtype)[:, None, None]
    beaten = tf.equal(windows, windows) & tf.not_equal(windows, peaks)
    candidates = tf.where(beaten, tf.constant(size, windows.dtype), places)
    winners = tf.stop_gradient(tf.reduce_min(candidates, 0))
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
    return tf.where(reads.length > 0, reads.begin + tf.minimum(steps, last), total)


@on_host
def _counts(taps: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """The steps in each window, or 1 for filler."""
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
