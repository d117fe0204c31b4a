"""Transposed convolution over the rows of a ragged batch.

It is what a convolution's backward pass gives that convolution's input. So the *long* rows of the
result stand for that input, and the *short* rows of `x` for the outputs that read it.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, sum_or_drop, widened
from tfops._core.kernel import Gather
from tfops._core.op import Op, Saving
from tfops._core.room import ragged_op
from tfops._core.rows import slots_of
from tfops.raw._conv import products
from tfops.raw._conv.gathered import own_if_read, readers_of, slots_read
from tfops.raw._conv.stream import continued, last_steps, trimmed
from tfops.raw._growth import Growth, Rows, lengthening
from tfops.raw._windows import Window, check_padding, check_window, reads_in


@ragged_op
def sequence_conv_transpose(
    x: tf.RaggedTensor,
    filter: Any,
    like: tf.RaggedTensor | None = None,
    *,
    strides: int = 1,
    dilation: int = 1,
    padding: str | int = "same",
    output_padding: int = 0,
    initial_state: Any = None,
    return_state: bool = False,
) -> Any:
    """A transposed convolution on each innermost row alone.

    In the full result, step `t` of `x` adds `filter[k] @ x[t]` at the place
    `t * strides + k * dilation`. `padding` says which places are kept.

    Args:
        x: `[rows, (steps), features]`, or nested rows.
        filter: `[size, filters, features]`.
        like: Ragged rows whose lengths the result takes, by cutting each row's end or going on past
            it. Its values aren't read.
        strides, dilation, padding, output_padding, initial_state, return_state: As for
            `SequenceConvTranspose`, which also gives the limit on `like`.

    Returns:
        `[rows, (new steps), filters]`, or with `return_state`, that and the state.

    >>> x = tf.ragged.constant([[[1.0], [2.0]], [[3.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv_transpose(x, tf.ones([3, 1, 1]), strides=2).to_list()
    [[[1.0], [1.0], [3.0], [2.0]], [[3.0], [3.0]]]
    """
    x = checks.ragged_batch("x", x)
    if x.flat_values.shape.rank != 2:
        raise ValueError(f"`x` must have one axis of features. Received: shape {x.shape}")
    shape = [None, None, x.shape[-1]]
    filter = checks.shaped("filter", filter, x.dtype, shape, "[size, filters, features]")
    window = check_window(
        ("filter.shape[0]", "strides", "dilation"), filter.shape[0], strides, dilation
    )
    growth, past = growth_of(window, padding, output_padding), steps_back(window)
    if return_state or initial_state is not None:
        check_streams(padding)
    if initial_state is None:
        y = _convolve(x, like, filter, growth=growth)
        return [y, last_steps(x, tf.zeros([past, x.shape[-1]], x.dtype))] if return_state else y
    longer, state = continued(x, initial_state, past)
    skipped = past * window.stride  # the outputs of the state's own steps
    later = Growth(dataclasses.replace(window, start=-skipped), -skipped, growth.slack - skipped)
    y = _convolve(longer, like, filter, growth=later)
    y = trimmed(y, x, window.stride) if like is None else y
    return [y, state] if return_state else y


def growth_of(window: Window, padding: Any, output_padding: Any) -> Growth:
    """The places of the full result that are kept."""
    padding, stride, overlap = check_padding(padding), window.stride, window.span - window.stride
    more = checks.integer("output_padding", output_padding, 0)
    if more and isinstance(padding, str):
        raise ValueError(
            "`output_padding` needs an integer `padding`, such as 0 for 'valid'. "
            f"Received: output_padding={more}, padding={padding!r}"
        )
    if more >= max(stride, window.dilation):
        raise ValueError(
            "`output_padding` must be below the stride or the dilation. Received: "
            f"output_padding={more}, with a stride of {stride} and a dilation of {window.dilation}"
        )
    if isinstance(padding, int):
        first, gain = padding, overlap - 2 * padding
    else:
        first = max(overlap, 0) // 2 if padding == "same" else 0
        gain = max(overlap, 0) if padding == "valid" else 0
    slack = max(max(gain, 0) + stride - 1, gain + more)
    return Growth(dataclasses.replace(window, start=-first), gain + more, slack)


def steps_back(window: Window) -> int:
    """How many earlier inputs reach the outputs of a step, under "causal" padding."""
    return (window.span - 1) // window.stride


def check_streams(padding: str | int) -> None:
    if padding != "causal":
        raise ValueError(
            "`return_state` and `initial_state` need `padding='causal'`. "
            f"Received: padding={padding!r}"
        )


@lengthening
def _convolve(x: tf.Tensor, filter: tf.Tensor, short: Rows, long: Rows, window: Window) -> Any:
    return Op(_forward, _backward)(x, filter, layout=(short, long), window=window)


def _forward(x: tf.Tensor, filter: tf.Tensor, short: Rows, long: Rows, *, window: Window) -> Saving:
    places = _places(short, long, window)
    if window.stride == 1 and filter.shape[2] <= 2 * filter.shape[1]:
        received = Gather(x, _sources(short, long, window))
        return Saving(products.of_windows(received, products.transposed(filter, 1), 1), [places])
    terms = tf.reshape(widened(products.to_windows(x, filter, 1)), [-1, filter.shape[1]])
    sums = sum_or_drop(terms, on_host(tf.reshape)(places, [-1]), long.total)
    return Saving(tf.cast(sums, x.dtype), [places])


def _backward(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, *layout: Any, window: Window
) -> list[tf.Tensor]:
    _, long, places = layout
    # Zero times a NaN would spoil the filter's gradient, so a step that is cut off reads as zeros.
    windows, steps = Gather(g, places), Gather(x, own_if_read(places, long.total))
    return [products.of_windows(windows, filter, 1), products.to_filter(windows, steps, filter, 1)]


@on_host
def _places(short: Rows, long: Rows, window: Window) -> tf.Tensor:
    """`[steps, size]`: the slot of the result that each tap adds to, or their number for none."""
    slots = slots_of(*short)
    # A step that `like` cuts off may lie so far out that its place would overflow.
    step = tf.minimum(slots.step, 2 * checks.MAX_STEPS // window.stride + 1)
    reads = reads_in(long.splits, slots, step * window.stride + window.start)
    return slots_read(reads, np.arange(window.size) * window.dilation, long.total, window, False)


@on_host
def _sources(short: Rows, long: Rows, window: Window) -> tf.Tensor:
    """The reverse of `_places`: for each slot of the result, the step that each tap brings."""
    slots = slots_of(*long)
    return readers_of(reads_in(short.splits, slots, slots.step - window.start), short.total, window)
