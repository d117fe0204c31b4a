"""Window pooling by TensorFlow's own op, on the rows laid out in a column.

That op is all the arithmetic, so there is nothing for XLA to fuse, and this has no kernel.
"""

import math
from typing import Any

import tensorflow as tf

from tfops._core.kernel import on_cpu, straight
from tfops._core.op import Op, Saving
from tfops._ops import column
from tfops._ops.column import Layout, laid_out, picked, to_steps
from tfops._ops.window import Window

GAP, MINUS_INFINITY, LOWEST, OTHER, NAN = range(5)  # the classes of values, in rising order


def suits(window: Window) -> bool:
    return column.suits(window) and on_cpu()


def _options(window: Window) -> dict[str, Any]:
    sizes = {"ksize": [1, 1, window.size, 1], "strides": [1, 1, window.stride, 1]}
    return {**sizes, "padding": "VALID"}


def _max(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    layout = column.layout_of(splits, tf.shape(x)[0], window=window)
    cells = laid_out(x, layout.step_of_cell, window, -math.inf)
    slots = tf.raw_ops.MaxPool(input=cells, **_options(window))
    # Doubling turns the lowest finite number, which TensorFlow's op also mistakes, into -inf.
    ordinary = tf.math.is_finite(tf.reduce_sum(tf.stop_gradient(x)) * 2)

    def with_extremes() -> tf.Tensor:
        _, best = _classes(tf.stop_gradient(x), layout, window)
        nan, lowest = (tf.constant(value, x.dtype) for value in (math.nan, -math.inf))
        return tf.where(best == NAN, nan, tf.where(best == MINUS_INFINITY, lowest, slots))

    peaks = with_extremes() if straight() else tf.cond(ordinary, lambda: slots, with_extremes)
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


def _max_backward(g: tf.Tensor, x: tf.Tensor, _: tf.Tensor, *saved: Any, window: Window) -> Any:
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

    found = with_extremes() if straight() else tf.cond(ordinary, lambda: d_cells, with_extremes)
    return to_steps(found, layout, window)


def _average(x: tf.Tensor, splits: tf.Tensor, *, window: Window) -> Saving:
    layout = column.layout_of(splits, tf.shape(x)[0], window=window)
    slots = tf.raw_ops.AvgPool(value=laid_out(x, layout.step_of_cell, window), **_options(window))
    return Saving(_over_real(picked(slots, layout.slot_of_output), layout, window), [layout])


def _average_backward(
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
    shares = tf.raw_ops.AvgPool(value=real[:, None, :, None], **_options(window))
    return y / picked(shares, layout.slot_of_output)


MAX, AVERAGE = Op(_max, _max_backward), Op(_average, _average_backward)
