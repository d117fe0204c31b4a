"""Convolution over the rows of a ragged batch, and the choice among its designs.

In every design `x` holds the flat values, and `filter` is `[size, features of a group, filters]`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host, resized, take
from tfops._core.op import one_call
from tfops._core.packing import pick
from tfops._core.room import has_room, ragged_op
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    outer_rows,
    slots_of,
    with_innermost,
)
from tfops._core.sums import activated
from tfops.raw import _column as column
from tfops.raw._conv import shifted
from tfops.raw._conv.gathered import BY_OUTPUTS, BY_STEPS
from tfops.raw._conv.lean import LEAN
from tfops.raw._conv.native import in_column
from tfops.raw._conv.sparse import skipping_zeros
from tfops.raw._sequence_pool import sequence_pool
from tfops.raw._windows import Window, check_window, over_windows, place_window

NARROW = 24  # features


@ragged_op
def sequence_conv(
    x: tf.RaggedTensor,
    filter: Any,
    padding_data: Any = None,
    *,
    context_length: int = 3,
    context_start: int = 0,
    context_stride: int = 1,
    dilation: int = 1,
    padding: str | None = None,
    groups: int = 1,
    initial_state: Any = None,
    return_state: bool = False,
) -> Any:
    """Convolve each innermost row of a ragged batch on its own.

    Output step `t` joins the steps `j = t * context_stride + context_start + k * dilation`, for
    `k = 0 .. context_length - 1`, and multiplies them by `filter`.

    Args:
        x: `[rows, (steps), features]`, or nested rows such as `[rows, (sentences), (steps), ...]`.
        filter: `[context_length * features / groups, filters]`.
        padding_data: `[up + down, features]`, read outside a row in place of zeros, where
            `up = max(0, -context_start)` and
            `down = max(0, context_start + (context_length - 1) * dilation)`. In a row of `n` steps,
            `j < 0` reads its row `up + j`, and `j >= n` its row `up + j - n`. With `padding`,
            take `context_start` here as `-(span // 2)` if `"same"` and `-span` if `"causal"`, where
            `span = (context_length - 1) * dilation`.
        context_length: The number of steps in a window.
        context_start: The offset of a window's first step. Negative is the past.
        context_stride: The distance between windows.
        dilation: The distance between the steps of a window.
        padding: `"same"`, `"causal"` or `"valid"`, to place the windows as Keras's Conv1D does, in
            place of `context_start`. `"valid"` drops the windows that overrun a row.
        groups: The number of groups to split the features and the filters into. Each group of
            filters reads only its own group of features.
        initial_state: `[rows, span, features]`: each row's last inputs, oldest first, to be read in
            place of the padding. It needs `padding="causal"` and a stride of 1.
        return_state: Whether to give `[outputs, state]`, for the next piece of each row.

    Returns:
        `[rows, (ceil(steps / context_stride)), filters]`, or fewer steps with `"valid"`.

    >>> x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv(x, tf.ones([3, 1]), context_start=-1).to_list()
    [[[3.0], [6.0], [5.0]], [[4.0]]]
    """
    sizes = (context_length, context_start, context_stride, dilation, padding, groups)
    x, weights, window = check_convolution(x, filter, padding_data, *sizes)
    if initial_state is None and not return_state:
        return convolve(x, *weights, window=window)
    check_streams(padding, window.stride)
    state = _state(x, initial_state, weights[1:], window.up)
    y, state = convolve_on(x.flat_values, innermost_splits(x), weights[0], state, window=window)
    y = x.with_flat_values(y)
    return [y, with_innermost(x, state, None)] if return_state else y


@ragged_op
def sequence_conv_pool(
    x: tf.RaggedTensor,
    filter: Any,
    padding_data: Any = None,
    *,
    bias: Any = None,
    activation: Callable[[tf.Tensor], tf.Tensor] | None = None,
    pool_type: str = "max",
    pad_value: float = 0.0,
    context_length: int = 3,
    context_start: int = 0,
    context_stride: int = 1,
    dilation: int = 1,
    padding: str | None = None,
    groups: int = 1,
) -> tf.RaggedTensor | tf.Tensor:
    """`sequence_conv`, a bias, an activation and `sequence_pool`, with a faster backward pass.

    After max pooling nearly all of the gradient is zero. On a CPU, and on rows of about 150
    steps or more, the backward pass skips those zeros.

    Args:
        bias: `[filters]`, or None.
        activation: A function of the values `[any, filters]`, or None.
        pool_type, pad_value: As for `sequence_pool`.
        x, filter and the rest: As for `sequence_conv`.

    Returns:
        `[rows, filters]`. Nested rows lose their innermost level.

    >>> x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv_pool(x, tf.ones([3, 1]), context_start=-1).numpy().tolist()
    [[6.0], [4.0]]
    """
    sizes = (context_length, context_start, context_stride, dilation, padding, groups)
    x, weights, window = check_convolution(x, filter, padding_data, *sizes)
    if not (activation is None or callable(activation)):
        raise TypeError(
            f"`activation` must be a function or None. Received: activation={activation!r}"
        )
    if bias is not None:
        bias = checks.shaped("bias", bias, x.dtype, weights[0].shape[1:], "[filters]")
    outputs = convolve(x, *weights, window=window, mostly_zero_gradient=pool_type == "max")
    return sequence_pool(activated(outputs, bias, activation), pool_type, pad_value=pad_value)


def design(
    window: Window,
    features: int,
    filters: int,
    groups: int,
    has_padding_data: bool,
    mostly_zero: bool,
) -> Callable[..., tf.Tensor]:
    """The fastest design, or in inference the lightest. `benchmarks/sweep.py` gave the numbers."""
    now = mode.current()
    lightest = now.convertible and window.size > window.stride and not now.compiles()
    if lightest and now.allows_branches:
        return LEAN
    if has_padding_data:
        return BY_OUTPUTS
    if now.room and groups == features == filters and shifted.suits(window):
        return shifted.BY_SHIFTS
    # `BY_STEPS` multiplies every step by every tap. A stride wastes part of that work, and so does
    # a long "valid" window, which may leave a row with far fewer outputs than steps.
    few_filters = window.stride * filters <= 2 * features
    little_waste = (window.stride - 1) * filters <= 32 * groups
    long_valid = window.rule == "valid" and window.span > 16
    gathered = BY_STEPS if few_filters and little_waste and not long_valid else BY_OUTPUTS
    if mostly_zero and groups == 1 and features > NARROW and now.cpu_only:
        return skipping_zeros(gathered)
    # A gather is slow on narrow steps, so long windows of them are better left where they lie.
    narrow = features <= NARROW and window.size >= 7 and filters <= 128 and window.dilation == 1
    inference = lightest and window.dilation == 1
    native = narrow or inference if groups == 1 else groups == features
    # The column has no place for filler, and XLA fuses gathers with the rest of the model.
    return in_column if native and column.suits(window) and not now.room else gathered


def convolve_rows(
    x: tf.Tensor,
    splits: tf.Tensor,
    filter: tf.Tensor,
    *padding: tf.Tensor,
    window: Window,
    mostly_zero_gradient: bool = False,
) -> tf.Tensor:
    """`filter` is `[size * features of a group, filters]`, and `padding` is trainable, if given."""
    features, width, filters = x.shape[1], filter.shape[0] // window.size, filter.shape[1]
    op = design(window, features, filters, features // width, bool(padding), mostly_zero_gradient)
    filter = tf.reshape(filter, [window.size, width, filters])
    return op(x, filter, *padding, layout=(splits,), window=window)


convolve = over_windows(convolve_rows)


def check_convolution(
    x: Any,
    filter: Any,
    padding_data: Any,
    context_length: Any,
    context_start: Any,
    context_stride: Any,
    dilation: Any,
    padding: Any,
    groups: Any,
) -> tuple[tf.RaggedTensor, list[tf.Tensor], Window]:
    """The arguments of `sequence_conv`, as `convolve` takes them."""
    x = checks.ragged_batch("x", x)
    names = ("context_length", "context_stride", "dilation")
    window = check_window(names, context_length, context_stride, dilation)
    if padding is not None and context_start != 0:
        raise ValueError(
            "`padding` places the window itself, so `context_start` must keep its default. "
            f"Received: context_start={context_start!r}, padding={padding!r}"
        )
    window = place_window(window, context_start, padding)
    features = x.shape[-1]
    height = window.size * group_width(groups, features, "the features")
    meaning = "[context_length * features of a group, filters]"
    filter = checks.shaped("filter", filter, x.dtype, [height, None], meaning)
    group_width(groups, filter.shape[1], "the filters")
    if padding_data is not None:
        padding_data = checks.weights("padding_data", padding_data, x.dtype)
        if window.up + window.down == 0:
            raise ValueError(
                "`padding_data` must be None when the window never leaves the row. Received: shape "
                f"{padding_data.shape} with context_length={window.size}, "
                f"context_start={context_start} and padding={padding!r}"
            )
        shape, meaning = [window.up + window.down, features], "[up + down, features]"
        checks.shaped("padding_data", padding_data, x.dtype, shape, meaning)
    if x.flat_values.shape.rank != 2:
        raise ValueError(f"`x` must have one axis of features. Received: shape {x.shape}")
    return x, [filter] if padding_data is None else [filter, padding_data], window


def group_width(groups: Any, channels: int, what: str) -> int:
    """How many of the `channels` each group has."""
    if channels % checks.integer("groups", groups, 1):
        raise ValueError(f"`groups` must divide {what}. Received: groups={groups} for {channels}")
    return channels // int(groups)


# A causal convolution that carries on from a state: the last inputs of each row.
#
# Each row's state is laid before its steps. The windows that fit in that are the causal ones, and
# its end is the new state.


def check_streams(padding: str | None, stride: int) -> None:
    if padding != "causal" or stride != 1:
        raise ValueError(
            "`return_state` and `initial_state` need `padding='causal'` and a stride of 1. "
            f"Received: padding={padding!r} and a stride of {stride}"
        )


@one_call(1, 1, 0, -2)
def convolve_on(
    x: tf.Tensor, splits: tf.Tensor, filter: tf.Tensor, state: tf.Tensor, *, window: Window
) -> tuple[tf.Tensor, tf.Tensor]:
    """The outputs and the new state. A `state` of rank 2 is that of every row."""
    rows, total, (past, features) = tf.size(splits) - 1, tf.shape(x)[0], state.shape[-2:]
    splits = checked_splits("x", total, splits)
    if state.shape.rank == 3:
        message = "`initial_state` must have an entry for each row. Received: {} for {} rows"
        splits = checks.same_sizes(splits, tf.shape(state)[0], rows, message)
    longer, sources, ends = _layout(splits, total, past, own_states=state.shape.rank == 3)
    steps = pick(tf.concat([x, tf.reshape(state, [-1, features])], 0), sources)
    valid = dataclasses.replace(window, start=0, rule="valid")
    y = convolve_rows(steps, longer, filter, window=valid)
    new_state = tf.reshape(pick(steps, ends), [rows, past, features])
    return resized(y, total) if has_room() else y, new_state


@on_host
def _layout(splits: tf.Tensor, total: tf.Tensor, past: int, own_states: bool) -> list[tf.Tensor]:
    """The longer rows' splits, where their steps come from, and the slots of the new state."""
    rows = tf.size(splits) - 1
    _, room = checks.batch_size("initial_state", rows, past)
    longer = splits + tf.range(rows + 1) * room
    slots = slots_of(longer, total + rows * room)
    old = total + slots.step + (slots.row * past if own_states else 0)
    sources = tf.where(slots.step < past, old, take(splits, slots.row) + slots.step - past)
    if has_room():
        sources = tf.where(slots.row < rows, sources, 0)
    return [longer, sources, tf.reshape(longer[1:, None] + tf.range(-past, 0), [-1])]


def _state(x: tf.RaggedTensor, given: Any, padding: list[tf.Tensor], span: int) -> tf.Tensor:
    """The state of each innermost row, or with none `given`, the one that they all start from."""
    shape = [span, x.shape[-1]]
    if given is None:
        return padding[0] if padding else tf.zeros(shape, x.dtype)
    if x.ragged_rank > 1:
        like = "the outer rows of `x`"
        given = checks.same_steps("initial_state", given, outer_rows(x), like).flat_values
    given = checks.weights("initial_state", given, x.dtype)
    if given.shape.rank != 3 or given.shape[1:].as_list() != shape:
        raise ValueError(
            "`initial_state` must have shape [rows, (size - 1) * dilation, features], here "
            f"[rows, {span}, {shape[1]}]. Received: shape {given.shape}"
        )
    return given
