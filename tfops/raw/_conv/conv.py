"""Convolution over the rows of a ragged batch, and the choice among its designs.

In every design `x` holds the flat values, and `filter` is `[size, features of a group, filters]`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.room import ragged_op
from tfops._core.sums import activated
from tfops.raw import _column as column
from tfops.raw._conv import shifted
from tfops.raw._conv.gathered import BY_OUTPUTS, BY_STEPS
from tfops.raw._conv.lean import LEAN
from tfops.raw._conv.native import in_column
from tfops.raw._conv.sparse import skipping_zeros
from tfops.raw._conv.stream import continued, last_steps, trimmed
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
    padding: str | int | None = None,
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
            take `context_start` here as `-(reach // 2)` if `"same"` and `-reach` if `"causal"`,
            where `reach = (context_length - 1) * dilation`. With an integer, both are `padding`.
        context_length: The number of steps in a window.
        context_start: The offset of a window's first step. Negative is the past.
        context_stride: The distance between windows.
        dilation: The distance between the steps of a window.
        padding: `"same"`, `"causal"` or `"valid"`, to place the windows as Keras's Conv1D does, in
            place of `context_start`. `"valid"` drops the windows that overrun a row. An integer is
            PyTorch's: `"valid"`, after that many zeros at each end of a row that isn't empty.
        groups: The number of groups to split the features and the filters into. Each group of
            filters reads only its own group of features.
        initial_state: `[rows, up, features]`: each row's last inputs, oldest first, to be read in
            place of the padding. Each length must then be a multiple of the stride. It needs
            `padding="causal"`, or `context_start = context_stride - reach - 1`.
        return_state: Whether to give `[outputs, state]`, for the next piece of each row.

    Returns:
        `[rows, (ceil(steps / context_stride)), filters]`. With an integer `padding`, or 0 for
        `"valid"`, `steps + 2 * padding - reach` takes the place of `steps`.

    >>> x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv(x, tf.ones([3, 1]), context_start=-1).to_list()
    [[[3.0], [6.0], [5.0]], [[4.0]]]
    """
    sizes = (context_length, context_start, context_stride, dilation, padding, groups)
    x, weights, window = check_convolution(x, filter, padding_data, *sizes)
    if return_state or initial_state is not None:
        check_streams(window, padding)
    if initial_state is None:
        y = convolve(x, *weights, window=window)
        if not return_state:
            return y
        before = (
            weights[1][: window.up] if weights[1:] else tf.zeros([window.up, x.shape[-1]], x.dtype)
        )
        return [y, last_steps(x, before)]
    longer, state = continued(x, initial_state, window.up, window.stride)
    fitting = dataclasses.replace(window, start=0, rule="valid") if window.up else window
    y = convolve(longer, weights[0], window=fitting)
    y = trimmed(y, x) if window.keeps_lengths else y
    return [y, state] if return_state else y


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
    padding: str | int | None = None,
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


def check_streams(window: Window, padding: str | int | None) -> None:
    """`padding` is None if `context_start` has placed the window."""
    start = window.stride - window.span
    if padding != "causal" and (padding, window.start) != (None, start):
        given = f"context_start={window.start}" if padding is None else f"padding={padding!r}"
        raise ValueError(
            "`return_state` and `initial_state` need `padding='causal'`, or a window that ends "
            f"where the next stride begins, here `context_start={start}`. Received: {given}"
        )
