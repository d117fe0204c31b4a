"""Convolution by TensorFlow's own op, on the rows laid out in a column.

That op is all the arithmetic, so there is nothing for XLA to fuse, and this has no kernel. Each
stage is an `Op` of its own, so that a second derivative can follow the cells.
"""

from typing import Any

import tensorflow as tf

from tfops._core.indexing import sizes, widened
from tfops._core.op import Op
from tfops.raw import _column as column
from tfops.raw._column import Layout
from tfops.raw._windows import Window

# oneDNN takes 100 times longer over the gradient of a wider filter. A taller one is fine.
WIDEST = 14


def in_column(
    x: tf.Tensor, filter: tf.Tensor, *, layout: tuple[tf.Tensor], window: Window
) -> tf.Tensor:
    """The convolution, with the signature of an `Op`. Any groups must have one feature each."""
    layout = (_layout(layout[0], tf.shape(x)[0], window),)
    cells = Op(_to_cells, _to_steps)(widened(x), layout=layout, window=window)
    image, options = _arguments(widened(filter), x.shape[1], window)
    slots = Op(_slide, _slide_backward)(cells, image, **options)
    return tf.cast(Op(_to_outputs, _to_slots)(slots, layout=layout, window=window), x.dtype)


def all_slots(
    x: tf.Tensor, filter: tf.Tensor, splits: tf.Tensor, total: tf.Tensor, window: Window
) -> tuple[tf.Tensor, tf.Tensor]:
    """The result of each slot and the slot of each output, for the first `total` steps.

    This is the forward pass alone, for use inside another `Op`. It takes any groups.
    """
    layout, (image, how) = _layout(splits, total, window), _arguments(filter, x.shape[1], window)
    cells = _to_cells(x, layout, window=window)
    if (groups := x.shape[1] // image.shape[2]) == 1:
        slots = _slide(cells, image, **how)
    else:  # on a CPU, TensorFlow's op has no gradient for groups
        parts = zip(tf.split(cells, groups, 3), tf.split(image, groups, 3), strict=True)
        slots = tf.concat([_slide(*part, **how) for part in parts], 3)
    return tf.reshape(slots, [-1, filter.shape[2]]), layout.slot_of_output


def _layout(splits: tf.Tensor, total: tf.Tensor, window: Window) -> Layout:
    return column.layout_of(splits, total, window=window, only_read=True)


def _arguments(filter: tf.Tensor, features: int, window: Window) -> tuple[tf.Tensor, Any]:
    """The filter and the options of `_slide`."""
    depthwise = filter.shape[1] == 1 < features
    taps = [window.size, 1] if window.dilation > 1 else [1, window.size]
    return tf.reshape(filter, [*taps, features if depthwise else filter.shape[1], -1]), {
        "op": "DepthwiseConv2dNative" if depthwise else "Conv2D",
        "strides": [1, window.stride, window.stride, 1],
        "padding": "VALID",
    }


def _slide(cells: tf.Tensor, filter: tf.Tensor, *, op: str, **options: Any) -> tf.Tensor:
    return getattr(tf.raw_ops, op)(input=cells, filter=filter, **options)


def _slide_backward(
    g: tf.Tensor, cells: tf.Tensor, filter: tf.Tensor, *, op: str, **options: Any
) -> list[tf.Tensor]:
    to_cells, to_filter = (getattr(tf.raw_ops, f"{op}Backprop{x}") for x in ("Input", "Filter"))
    d_cells = to_cells(input_sizes=tf.shape(cells), filter=filter, out_backprop=g, **options)
    shape = filter.shape.as_list()
    if shape[1] > WIDEST:
        cells, g, shape[:2] = _upright(cells), _upright(g), [shape[1], 1]
    d_filter = to_filter(input=cells, filter_sizes=shape, out_backprop=g, **options)
    return [d_cells, tf.reshape(d_filter, filter.shape)]


def _upright(images: tf.Tensor) -> tf.Tensor:
    pieces, _, width, features = sizes(images)
    return tf.reshape(images, [pieces, width, 1, features])


def _to_cells(x: tf.Tensor, layout: Layout, *, window: Window) -> tf.Tensor:
    return column.laid_out(x, layout.step_of_cell, window)


def _to_steps(g: tf.Tensor, x: tf.Tensor, layout: Layout, *, window: Window) -> tf.Tensor:
    return column.to_steps(g, layout, window)


def _to_outputs(slots: tf.Tensor, layout: Layout, *, window: Window) -> tf.Tensor:
    return column.picked(slots, layout.slot_of_output)


def _to_slots(g: tf.Tensor, slots: tf.Tensor, layout: Layout, *, window: Window) -> tf.Tensor:
    return column.laid_out(g, layout.output_of_slot, window)
