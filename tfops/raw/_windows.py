"""Where the windows of a convolution or a pool fall."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, take
from tfops._core.room import carry_longest, has_room
from tfops._core.rows import (
    Slots,
    innermost_splits,
    lengths_of,
    over_rows,
    slots_of,
    splits_of,
    with_innermost,
)

PADDINGS = ("same", "valid", "causal")
MAX_SIZE = 4096
MAX_REACH = 2**24


@dataclasses.dataclass(frozen=True)
class Window:
    """Output `t` of a row reads the steps `t * stride + start + k * dilation`, for `k < size`.

    The rules "same" and "valid" are Conv1D's: the first centres the windows of each row, which with
    a stride moves `start`, and the second drops the windows that overrun the row. Under "valid", a
    `start` below 0 is padding at both ends, which the windows may cover.
    """

    size: int
    start: int
    stride: int
    dilation: int
    rule: str = "fixed"

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def up(self) -> int:
        """How far the window can reach before a row."""
        return max(0, -self.start)

    @property
    def down(self) -> int:
        """How far the window can reach after a row."""
        return self.up if self.rule == "valid" else max(0, self.start + self.span - 1)

    @property
    def gain(self) -> int:
        """How many more outputs than steps a row would have with a stride of 1."""
        return 2 * self.up - (self.span - 1) if self.rule == "valid" else 0

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self.gain == 0

    @property
    def reads_every_step(self) -> bool:
        """Whether each output reads the step in its own place."""
        return self.keeps_lengths and -self.start in range(0, self.span, self.dilation)

    def output_length(self, length: Any) -> Any:
        """For an int or a tensor of lengths."""
        return (gained(length, self.gain) + (self.stride - 1)) // self.stride

    def starts(self, lengths: tf.Tensor) -> tf.Tensor:
        """`start` for each row."""
        if self.rule != "same":
            return tf.fill(tf.shape(lengths), self.start)
        covered = (self.output_length(lengths) - 1) * self.stride + self.span
        return -(tf.maximum(covered - lengths, 0) // 2)


def gained(length: Any, gain: int) -> Any:
    """An int or a tensor of lengths plus `gain`, but not below 0. An empty row stays empty."""
    if gain == 0:
        return length
    if not tf.is_tensor(length):
        return max(length + gain, 0) if length else 0
    return tf.maximum(length + gain, 0) if gain < 0 else length + tf.minimum(length, 1) * gain


def check_padding(padding: Any) -> str | int:
    if not isinstance(padding, str):
        return checks.integer("padding", padding, 0, MAX_REACH)
    if padding not in PADDINGS:
        raise ValueError(
            f"`padding` must be one of {list(PADDINGS)}, or an integer. "
            f"Received: padding={padding!r}"
        )
    return padding


def check_window(names: tuple[str, str, str], size: Any, stride: Any, dilation: Any) -> Window:
    """A window that starts at 0. `names` are the caller's names for the three arguments."""
    size = checks.integer(names[0], size, 1, MAX_SIZE)
    stride = checks.integer(names[1], stride, 1, MAX_REACH)
    return Window(size, 0, stride, checks.integer(names[2], dilation, 1, MAX_REACH // size))


def place_window(window: Window, context_start: Any, padding: Any) -> Window:
    """Move `window` to where `padding` puts it, or with none, to `context_start`."""
    if padding is None:
        start = checks.integer("context_start", context_start, -MAX_REACH, MAX_REACH)
        return dataclasses.replace(window, start=start)
    if isinstance(padding := check_padding(padding), int):
        return dataclasses.replace(window, start=-padding, rule="valid")
    if padding == "causal":
        return dataclasses.replace(window, start=1 - window.span)
    start = -((window.span - 1) // 2) if padding == "same" else 0
    return dataclasses.replace(window, start=start, rule=padding)


class Reads(NamedTuple):
    """For each slot of a result: the step it reads from, and the row which that step lies in."""

    anchor: tf.Tensor
    begin: tf.Tensor
    length: tf.Tensor

    def steps(self, offsets: Any) -> tf.Tensor:
        """`[offsets, slots]`: the steps at `offsets` from each anchor."""
        # Offsets on the first axis are faster than on the last.
        return tf.reshape(tf.cast(offsets, tf.int32), [-1, 1]) + self.anchor

    def indices(self, steps: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        """The slots that hold `steps`. Outside the row it is `total`, which reads as zeros."""
        return tf.where((steps >= 0) & (steps < self.length), self.begin + steps, total)


def over_windows(body: Callable[..., tf.Tensor]) -> Callable[..., tf.RaggedTensor]:
    """`over_rows` for a `body` that takes a `window`, and gives one output for each window."""

    @over_rows
    def slide(x: tf.Tensor, splits: tf.Tensor, *weights: Any, **options: Any) -> Any:
        outputs = body(x, splits, *weights, **options)
        return outputs, _output_splits(splits, tf.shape(x)[0], options["window"])

    def run(x: tf.RaggedTensor, *weights: tf.Tensor, **options: Any) -> tf.RaggedTensor:
        values, splits = slide(x, *weights, **options)
        if options["window"].keeps_lengths:
            return x.with_flat_values(values)
        y = with_innermost(x, values, splits)
        carry_longest(innermost_splits(x), innermost_splits(y), options["window"].output_length)
        return y

    return run


@on_host
def _output_splits(splits: tf.Tensor, total: tf.Tensor, window: Window) -> tf.Tensor:
    return splits if window.keeps_lengths else splits_of(output_sizes(splits, total, window)[0])


def output_sizes(
    splits: tf.Tensor, total: tf.Tensor, window: Window
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's number of outputs, and the slots of the result."""
    lengths = lengths_of(splits)
    if window.gain > 0:
        lengths, total = with_gain(lengths, total, window.gain)
    lengths = window.output_length(lengths)
    if not has_room():
        return lengths, tf.reduce_sum(lengths)
    # Each row may round up by one output.
    return lengths, tf.minimum(total // window.stride + tf.size(lengths), total)


def with_gain(lengths: tf.Tensor, total: tf.Tensor, gain: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The `lengths`, once each can `gain` that many steps, and the `total` if they all do."""
    most = tf.cast(total, tf.int64) + tf.size(lengths, tf.int64) * gain
    message = f"`padding` must leave at most {checks.MAX_STEPS} steps in all. Received: {{}}"
    return checks.require(lengths, most <= checks.MAX_STEPS, message, most), tf.cast(most, tf.int32)


def reads_of_outputs(splits: tf.Tensor, total: tf.Tensor, window: Window) -> Reads:
    """For each output, the step at which its window starts."""
    if window.keeps_lengths:
        slots = slots_of(splits, total)
        return Reads(slots.step + window.start, slots.begin, slots.length)
    out_lengths, count = output_sizes(splits, total, window)
    outputs = slots_of(splits_of(out_lengths), count)
    start = _start_of(outputs, splits, window)
    return reads_in(splits, outputs, outputs.step * window.stride + start)


def reads_of_steps(splits: tf.Tensor, total: tf.Tensor, window: Window) -> Reads:
    """For each step, its distance from the start of its row's first window, and the output row."""
    slots = slots_of(splits, total)
    if window.keeps_lengths:
        return Reads(slots.step - window.start, slots.begin, slots.length)
    out_splits = splits_of(output_sizes(splits, total, window)[0])
    return reads_in(out_splits, slots, slots.step - _start_of(slots, splits, window))


def reads_in(splits: tf.Tensor, slots: Slots, anchor: tf.Tensor) -> Reads:
    """Each of the `slots` reads from its `anchor`, in the same row of another batch's `splits`."""
    return Reads(anchor, tf.gather(splits, slots.row), take(lengths_of(splits), slots.row))


def _start_of(slots: Slots, splits: tf.Tensor, window: Window) -> Any:
    if window.rule != "same":
        return window.start
    return take(window.starts(lengths_of(splits)), slots.row)
