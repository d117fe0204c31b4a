"""Convolution over the rows of a ragged batch."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import innermost_splits, outer_rows, with_innermost
from tfops._core.tracing import no_autograph
from tfops._ops.conv import convolve, group_width
from tfops._ops.conv.streaming import check_streams, convolve_on
from tfops._ops.window import Window, check_window, place_window


@no_autograph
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
    filter = checks.weights("filter", filter, x.dtype)
    width = group_width(groups, features, "the features")
    if filter.shape.rank != 2 or filter.shape[0] != window.size * width or not filter.shape[1]:
        raise ValueError(
            "`filter` must have shape [context_length * features of a group, filters], here "
            f"[{window.size} * {width}, filters]. Received: shape {filter.shape}"
        )
    group_width(groups, filter.shape[1], "the filters")
    if padding_data is not None:
        padding_data = checks.weights("padding_data", padding_data, x.dtype)
        if window.up + window.down == 0:
            raise ValueError(
                "`padding_data` must be None when the window never leaves the row. Received: shape "
                f"{padding_data.shape} with context_length={window.size}, "
                f"context_start={context_start} and padding={padding!r}"
            )
        if padding_data.shape.as_list() != [window.up + window.down, features]:
            raise ValueError(
                "`padding_data` must have shape [up + down, features], here "
                f"[{window.up} + {window.down}, {features}]. Received: shape {padding_data.shape}"
            )
    if x.flat_values.shape.rank != 2:
        raise ValueError(f"`x` must have one axis of features. Received: shape {x.shape}")
    return x, [filter] if padding_data is None else [filter, padding_data], window
