"""Convolution over the rows of a ragged batch, by the direct product or by Winograd's tiles."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.kernel import Source
from tfops._core.op import Op
from tfops._core.rows import checked_splits, innermost_splits, with_innermost
from tfops._core.tracing import one_call
from tfops._ops.conv import direct, winograd
from tfops._ops.window import Window, output_splits


def group_width(groups: Any, channels: int, what: str) -> int:
    """How many of the `channels` each group has."""
    if channels % checks.integer("groups", groups, 1):
        raise ValueError(f"`groups` must divide {what}. Received: groups={groups} for {channels}")
    return channels // int(groups)


def convolve(
    x: tf.RaggedTensor, filter: tf.Tensor, padding: tf.Tensor | None, window: Window
) -> tf.RaggedTensor:
    """`filter` is `[size * features of a group, filters]`."""
    shape = (x.shape[-1], filter.shape[1])
    simple = padding is None and filter.shape[0] == window.size * shape[0]
    overhead = winograd.overhead(window, shape, x.dtype) if simple else None
    tensors = (x.flat_values, innermost_splits(x), filter, *([] if padding is None else [padding]))
    values, splits = _convolve(*tensors, window=window, overhead=overhead)
    return x.with_flat_values(values) if window.keeps_lengths else with_innermost(x, values, splits)


@one_call(1, 1, 0, 0)
def _convolve(
    x: tf.Tensor,
    splits: tf.Tensor,
    filter: tf.Tensor,
    *padding: tf.Tensor,
    window: Window,
    overhead: float | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    splits = checked_splits("x", x, splits)
    filter = tf.reshape(filter, [window.size, filter.shape[0] // window.size, filter.shape[1]])
    op = Op(_forward, _backward)
    values = op(x, filter, *padding, layout=(splits,), window=window, overhead=overhead)
    return values, output_splits(splits, window)


# Both passes make the `Source` before they branch, so that the graph optimizer shares one copy.
def _forward(x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, **options: Any) -> Any:
    arguments = (Source.of(x), filter, *others)
    return _cheaper(direct.forward, winograd.forward, arguments, [filter, x], **options)


def _backward(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, *others: tf.Tensor, **options: Any
) -> Any:
    arguments = (g, Source.of(x), filter, *others)
    return _cheaper(direct.backward, winograd.backward, arguments, [filter, x, g], **options)


def _cheaper(
    product: Any, tiles: Any, arguments: Any, factors: Any, window: Window, overhead: float | None
) -> Any:
    """Take tiles where allowed, on a large batch with safe `factors`. The splits come last."""
    if overhead is None:
        return product(*arguments, window=window)
    pays = winograd.saving(arguments[-1], window) > overhead
    return tf.cond(
        tf.cond(pays, lambda: winograd.safe(*factors), lambda: tf.constant(False)),
        lambda: tiles(*arguments, window=window),
        lambda: product(*arguments, window=window),
    )
