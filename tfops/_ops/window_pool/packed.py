"""Window pooling by TensorFlow's own op, over all the rows laid end to end in one column.

Each row starts on a multiple of the stride, with a gap after it. For size 3 and stride 2, "same":

    cells     . a b c . . . . d e . . . . . . .     a dot is a gap
    slots     0   1   2   3   4   5   6   7         a slot is a window; the outputs are 0, 1 and 4
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core.kernel import plain_on_cpu
from tfops._core.op import Op, Saving
from tfops._core.rows import lengths_of, row_of, splits_of
from tfops._ops.window import Window

MAX_SIZE = 8  # a gap is about as long as a window
GAP, MINUS_INFINITY, LOWEST, OTHER, NAN = range(5)  # the classes of values, in rising order


def suits(window: Window) -> bool:
    """On a CPU this is over twice as fast as plain gathers, but XLA would compile each length."""
    return window.stride <= window.size <= MAX_SIZE and plain_on_cpu()


class _Layout(NamedTuple):
    cell_of_step: tf.Tensor
    step_of_cell: tf.Tensor  # the number of steps, in a gap
    slot_of_output: tf.Tensor
    output_of_slot: tf.Tensor  # the number of outputs, in a slot that isn't one


def _layout(splits: tf.Tensor, *, window: Window) -> _Layout:
    lengths = lengths_of(splits)
    outputs = window.output_length(lengths)
    gap = -(-window.size // window.stride)
    slots = splits_of(outputs + gap * tf.sign(lengths))
    cell = _moved(splits, slots[:-1] * window.stride - window.starts(lengths))
    slot = _moved(splits_of(outputs), slots[:-1])
    cells = slots[-1] * window.stride + window.size
    return _Layout(cell, _inverse(cell, cells), slot, _inverse(slot, slots[-1] + 1))


def _moved(splits: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """Where each item goes when the rows begin at `starts`."""
    return tf.range(splits[-1]) + tf.gather(starts - splits[:-1], row_of(splits, splits[-1]))


def _inverse(places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    size = tf.size(places)
    return size + tf.math.unsorted_segment_sum(tf.range(-size, 0), places, count)


def _column(x: tf.Tensor, indices: tf.Tensor, filler: float) -> tf.Tensor:
    """An image one pixel wide, since oneDNN shares the rows of an image among its threads."""
    extended = tf.concat([x, tf.fill([1, x.shape[1]], tf.constant(filler, x.dtype))], 0)
    return tf.gather(extended, indices[None, :, None])


def _picked(column: tf.Tensor, indices: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(column, [-1, like.shape[1]]), indices)


def _options(window: Window) -> dict[str, Any]:
    sizes = {"ksize": [1, window.size, 1, 1], "strides": [1, window.stride, 1, 1]}
    return {**sizes, "padding": "VALID"}


def _max(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    layout = _layout(splits, window=window)
    cells = _column(x, layout.step_of_cell, -math.inf)
    slots = tf.raw_ops.MaxPool(input=cells, **_options(window))
    ordinary = tf.math.is_finite(tf.nn.l2_loss(tf.stop_gradient(x)))

    def with_extremes() -> tf.Tensor:
        _, best = _classes(tf.stop_gradient(x), layout, window)
        nan, lowest = (tf.constant(value, x.dtype) for value in (math.nan, -math.inf))
        return tf.where(best == NAN, nan, tf.where(best == MINUS_INFINITY, lowest, slots))

    peaks = tf.cond(ordinary, lambda: slots, with_extremes)
    return Saving(_picked(peaks, layout.slot_of_output, x), [cells, slots, layout, ordinary])


def _classes(x: tf.Tensor, layout: _Layout, window: Window) -> tuple[tf.Tensor, tf.Tensor]:
    """The class of each cell, and the highest in each window.

    TensorFlow's op may skip NaN, and can't tell a gap from -inf or from the lowest finite number.
    So where a window's maximum is one of those, it pools these classes in place of the values.
    """
    above = [x > -math.inf, x > x.dtype.min]
    classes = tf.where(x == x, MINUS_INFINITY + sum(tf.cast(y, tf.int32) for y in above), NAN)
    cells = _column(tf.cast(classes, x.dtype), layout.step_of_cell, GAP)
    return cells, tf.raw_ops.MaxPool(input=cells, **_options(window))


def _max_backward(g: tf.Tensor, x: tf.Tensor, _: tf.Tensor, *saved: Any, window: Window) -> Any:
    cells, slots, layout, ordinary = saved
    g = _column(g, layout.output_of_slot, 0)

    def to_winners(cells: tf.Tensor, slots: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        options = _options(window)
        d_cells = tf.raw_ops.MaxPoolGrad(orig_input=cells, orig_output=slots, grad=g, **options)
        return _picked(d_cells, layout.cell_of_step, x)

    def with_extremes() -> tf.Tensor:
        classes, best = _classes(tf.stop_gradient(x), layout, window)
        zero = tf.zeros([], g.dtype)
        by_value = to_winners(cells, slots, tf.where(best == OTHER, g, zero))
        return by_value + to_winners(classes, best, tf.where(best == OTHER, zero, g))

    return tf.cond(ordinary, lambda: to_winners(cells, slots, g), with_extremes)


def _average(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    layout = _layout(splits, window=window)
    slots = tf.raw_ops.AvgPool(value=_column(x, layout.step_of_cell, 0), **_options(window))
    return Saving(_over_real(_picked(slots, layout.slot_of_output, x), layout, window), [layout])


def _average_backward(
    g: tf.Tensor, x: tf.Tensor, splits: tf.Tensor, layout: _Layout, *, window: Window
) -> tf.Tensor:
    g = _column(_over_real(g, layout, window), layout.output_of_slot, 0)
    shape = [1, tf.size(layout.step_of_cell), 1, x.shape[1]]
    d_cells = tf.raw_ops.AvgPoolGrad(orig_input_shape=shape, grad=g, **_options(window))
    return _picked(d_cells, layout.cell_of_step, x)


def _over_real(y: tf.Tensor, layout: _Layout, window: Window) -> tf.Tensor:
    """Divide each output by the share of its window that lies inside the row."""
    if window.rule == "valid":
        return y
    real = tf.cast(layout.step_of_cell < tf.size(layout.cell_of_step), y.dtype)
    shares = tf.raw_ops.AvgPool(value=real[None, :, None, None], **_options(window))
    return y / tf.gather(shares[0, :, 0], layout.slot_of_output)


MAX, AVERAGE = Op(_max, _max_backward), Op(_average, _average_backward)
