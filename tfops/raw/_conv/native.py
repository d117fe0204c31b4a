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
    [splits], total = layout, tf.shape(x)[0]
    places = column.layout_of(splits, total, window=window)
    layout = (column.without_unread(places, splits, total, window),)
    name = "Conv2D" if filter.shape[1] == x.shape[1] else "DepthwiseConv2dNative"
    taps = [window.size, 1] if window.dilation > 1 else [1, window.size]
    slots = Op(_slide, _slide_backward)(
        Op(_to_cells, _to_steps)(widened(x), layout=layout, window=window),
        tf.reshape(widened(filter), [*taps, x.shape[1], -1]),
        op=name,
        strides=[1, window.stride, window.stride, 1],
        padding="VALID",
    )
    return tf.cast(Op(_to_outputs, _to_slots)(slots, layout=layout, window=window), x.dtype)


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
