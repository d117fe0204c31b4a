"""All the rows laid end to end in one column, for TensorFlow's own sliding ops.

Each row starts on a multiple of the stride, and gaps keep every window within its own row. For
size 3 and stride 2, "same":

    cells     . a b c . . d e . .       a dot is a gap
    slots     0   1   2   3   4         a slot is a window; the outputs are 0, 1 and 3

The column is then cut into a batch of pieces, because those ops share their work among threads by
the batch. Each piece repeats the first cells of the next, so that its last window is whole.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import ceil_div, on_host, sizes, take
from tfops._core.kernel import few_sizes
from tfops._core.op import shared
from tfops._core.rows import lengths_of, runs, splits_of
from tfops.raw._windows import Window, reads_of_steps

MAX_DILATION = 8  # each row costs a gap of about half the window's span, however short it is
FEW_CELLS = 2048


class Layout(NamedTuple):
    step_of_cell: tf.Tensor  # `[pieces, cells]`; a gap holds the number of steps
    cell_of_step: tf.Tensor  # each step's own cell, not its copy in the piece before
    output_of_slot: tf.Tensor  # `[pieces, slots]`; an unused slot holds the number of outputs
    slot_of_output: tf.Tensor


def suits(window: Window) -> bool:
    """Whether the windows leave no holes, and each starts at or before its own step."""
    plain = window.dilation == 1 or (window.stride == 1 and window.dilation <= MAX_DILATION)
    return plain and window.stride <= window.size and -window.span < window.start <= 0


def is_compact(rows: tf.Tensor, total: tf.Tensor, window: Window) -> tf.Tensor:
    """Whether the gaps of a batch are few, or add at most half to its steps."""
    return tf.minimum(rows, total) <= (total // 2 + FEW_CELLS) // max(_longest_gap(window), 1)


@shared
@on_host
def layout_of(
    splits: tf.Tensor, total: tf.Tensor, *, window: Window, only_read: bool = False
) -> Layout:
    """With `only_read`, each step that no output reads leaves a gap in its place."""
    stride, lengths = window.stride, lengths_of(splits)
    outputs, before = window.output_length(lengths), -window.starts(lengths)
    # Every row starts with a gap of at least `least` cells, which the windows of the row before may
    # read too. `reach` is the number of cells that a row's windows need beyond that gap.
    least = _least_gap(window)
    before, reach = before * tf.sign(lengths), (outputs - 1) * stride + (window.span - least)
    slots = splits_of(ceil_div(tf.maximum(before + lengths, reach * tf.sign(outputs)), stride))
    # `most` bounds the cells from shapes alone, so XLA compiles a caller's function only once.
    most = total + tf.minimum(tf.size(lengths), total) * _longest_gap(window)
    pieces, piece = _cut(few_sizes(ceil_div(most, stride)), window)
    advance, repeated = piece * stride, window.span - stride

    starts = slots[:-1] * stride + before
    cell = runs(starts, lengths, total)
    size = (pieces + 1) * advance
    reads_all = window.reads_every_step or (window.rule == "same" and window.dilation == 1)
    if only_read and not reads_all:
        steps = _read_at(starts, splits, total, size, window)
    else:
        steps = _items_at(starts, splits, lengths, size)
    steps = tf.reshape(steps, [pieces + 1, advance])
    count = total if window.keeps_lengths else tf.reduce_sum(outputs)
    used = _items_at(slots[:-1], splits_of(outputs), outputs, pieces * piece)
    return Layout(
        tf.concat([steps[:-1], steps[1:, :repeated]], 1),
        cell + cell // advance * repeated,
        tf.reshape(used, [pieces, piece]),
        runs(slots[:-1], outputs, count),
    )


def _least_gap(window: Window) -> int:
    return (window.span - window.stride) // 2 if window.rule == "same" else window.up


def _longest_gap(window: Window) -> int:
    """The most cells that a row takes beyond its own steps."""
    beyond = 0 if window.rule == "valid" else window.span - 1 - _least_gap(window)
    return max(window.up, beyond) + window.stride - 1


def _cut(slots: tf.Tensor, window: Window) -> tuple[tf.Tensor, tf.Tensor]:
    """The number of pieces, and the slots of each. The repeats add about a sixteenth.

    A piece has a multiple of 16 slots, because oneDNN takes a millisecond to set up each new shape.
    """
    unit, overlap = 16 * window.dilation, ceil_div(window.size, window.stride)
    pieces = tf.maximum(ceil_div(slots, unit * max(overlap, 16)), 1)
    return pieces, unit * tf.maximum(ceil_div(slots, unit * pieces), ceil_div(overlap, 16))


def _items_at(
    starts: tf.Tensor, splits: tf.Tensor, lengths: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """The index of the item in each of `size` places, when the rows begin at `starts`.

    Each row has its first `lengths` items there. Any other place holds the number of items.
    """
    count = splits[-1]
    gaps = tf.concat([starts, [size]], 0) - tf.pad(starts + lengths, [[1, 0]])
    firsts = tf.stack([tf.fill(tf.shape(splits), count), splits], 1)
    counts = tf.stack([gaps, tf.pad(lengths, [[0, 1]])], 1)
    return tf.minimum(runs(tf.reshape(firsts, [-1]), tf.reshape(counts, [-1]), size), count)


def _read_at(
    starts: tf.Tensor, splits: tf.Tensor, total: tf.Tensor, size: tf.Tensor, window: Window
) -> tf.Tensor:
    """`_items_at` for the steps that some output reads."""
    lengths = lengths_of(splits)
    if window.dilation == 1:  # then those that none reads are at the end of their row
        outputs = window.output_length(lengths)
        end = (outputs - 1) * window.stride + window.starts(lengths) + window.span
        return _items_at(starts, splits, tf.minimum(lengths, end * tf.sign(outputs)), size)
    reads = reads_of_steps(splits, total, window)
    last_tap = tf.minimum(reads.anchor // window.dilation, window.size - 1)
    read = reads.anchor - last_tap * window.dilation < reads.length  # the stride is 1
    kept = tf.where(read, tf.range(total), total)
    return take(kept, _items_at(starts, splits, lengths, size), total)


def laid_out(x: tf.Tensor, indices: tf.Tensor, window: Window, filler: Any = 0) -> tf.Tensor:
    """The pieces as images. Each is one pixel high, which is the fastest, unless it is dilated.

    Then it is `dilation` pixels wide, so that the steps of a window lie one above the other.
    """
    return take(x, on_host(tf.reshape)(indices, image_shape(indices, window)), filler)


@on_host
def image_shape(indices: tf.Tensor, window: Window) -> list[Any]:
    pieces, size = sizes(indices)
    wide = window.dilation
    return [pieces, size // wide, wide] if wide > 1 else [pieces, 1, size]


def picked(images: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(images, [-1, images.shape[-1]]), indices)


def to_steps(d_cells: tf.Tensor, layout: Layout, window: Window) -> tf.Tensor:
    """The gradient of the steps: that of their cells, and of the repeats of those."""
    repeated = window.span - window.stride
    return design()(d_cells, layout, repeated) if repeated else picked(d_cells, layout.cell_of_step)


def design() -> Callable[..., tf.Tensor]:
    """How `to_steps` adds the repeats. On a GPU, determinism would move a scatter to the host."""
    return _sum_cells if mode.current().host_launches_ops else _scatter_repeats


def _sum_cells(d_cells: tf.Tensor, layout: Layout, _: int) -> tf.Tensor:
    cells = tf.reshape(d_cells, [-1, d_cells.shape[-1]])
    return tf.math.unsorted_segment_sum(cells, *_owners(layout))


def _scatter_repeats(d_cells: tf.Tensor, layout: Layout, repeated: int) -> tf.Tensor:
    features = d_cells.shape[-1]
    steps, real = _repeats(layout, repeated)
    repeats = tf.reshape(d_cells, [*sizes(layout.step_of_cell), features])[:-1, -repeated:]
    repeats = tf.where(real, repeats, tf.zeros([], repeats.dtype))
    return tf.tensor_scatter_nd_add(picked(d_cells, layout.cell_of_step), steps, repeats)


@on_host
def _owners(layout: Layout) -> tuple[tf.Tensor, tf.Tensor]:
    """The step of each cell, or -1 in a gap, and the number of steps."""
    steps, total = tf.reshape(layout.step_of_cell, [-1]), tf.size(layout.cell_of_step)
    return tf.where(steps < total, steps, -1), total


@on_host
def _repeats(layout: Layout, repeated: int) -> tuple[tf.Tensor, tf.Tensor]:
    """For each cell that repeats one of the next piece: its step, and whether it has one.

    A gap gets the step 0. The last piece repeats nothing.
    """
    steps = layout.step_of_cell[:-1, -repeated:, None]
    real = steps < tf.size(layout.cell_of_step)
    return tf.where(real, steps, 0), real
