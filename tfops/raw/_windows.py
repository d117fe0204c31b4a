"""Where the windows of a convolution or a pool fall."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, take
from tfops._core.room import carry_longest, has_room
from tfops._core.rows import (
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
    a stride moves `start`, and the second drops the windows that overrun the row.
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
        return 0 if self.rule == "valid" else max(0, self.start + self.span - 1)

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and (self.rule != "valid" or self.size == 1)

    @property
    def reads_every_step(self) -> bool:
        """Whether each output reads the step in its own place."""
        return self.keeps_lengths and -self.start in range(0, self.span, self.dilation)

    def output_length(self, length: Any) -> Any:
        """For an int or a tensor of lengths."""
        if self.rule == "valid":
            length = length - (self.span - 1)
            length = tf.maximum(length, 0) if tf.is_tensor(length) else max(length, 0)
        return (length + (self.stride - 1)) // self.stride

    def starts(self, lengths: tf.Tensor) -> tf.Tensor:
        """`start` for each row."""
        if self.rule != "same":
            return tf.fill(tf.shape(lengths), self.start)
        covered = (self.output_length(lengths) - 1) * self.stride + self.span
        return -(tf.maximum(covered - lengths, 0) // 2)


def check_window(names: tuple[str, str, str], size: Any, stride: Any, dilation: Any) -> Window:
    """A window that starts at 0. `names` are the caller's names for the three arguments."""
    size = checks.integer(names[0], size, 1, MAX_SIZE)
    stride = checks.integer(names[1], stride, 1, MAX_REACH)
    return Window(size, 0, stride, checks.integer(names[2], dilation, 1, MAX_REACH // size))


def place_window(window: Window, context_start: Any, padding: Any) -> Window:
    """Move `window` to where Conv1D's `padding` puts it, or with none, to `context_start`."""
    if padding is None:
        start = checks.integer("context_start", context_start, -MAX_REACH, MAX_REACH)
        return dataclasses.replace(window, start=start)
    if checks.choice("padding", padding, PADDINGS) == "causal":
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
    lengths = window.output_length(lengths_of(splits))
    if not has_room():
        return lengths, tf.reduce_sum(lengths)
    # Each row may round up by one output.
    return lengths, tf.minimum(total // window.stride + tf.size(lengths), total)


def reads_of_outputs(splits: tf.Tensor, total: tf.Tensor, window: Window) -> Reads:
    """For each output, the step at which its window starts."""
    if window.keeps_lengths:
        slots = slots_of(splits, total)
        return Reads(slots.step + window.start, slots.begin, slots.length)
    lengths, (out_lengths, slots) = lengths_of(splits), output_sizes(splits, total, window)
    outputs = slots_of(splits_of(out_lengths), slots)
    anchor = outputs.step * window.stride + take(window.starts(lengths), outputs.row)
    return Reads(anchor, tf.gather(splits, outputs.row), take(lengths, outputs.row))


def reads_of_steps(splits: tf.Tensor, total: tf.Tensor, window: Window) -> Reads:
    """For each step, its distance from the start of its row's first window, and the output row."""
    slots = slots_of(splits, total)
    if window.keeps_lengths:
        return Reads(slots.step - window.start, slots.begin, slots.length)
    lengths, (out_lengths, _) = lengths_of(splits), output_sizes(splits, total, window)
    return Reads(
        slots.step - take(window.starts(lengths), slots.row),
        tf.gather(splits_of(out_lengths), slots.row),
        take(out_lengths, slots.row),
    )
