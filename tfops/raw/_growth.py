"""How long each row becomes, in an op that undoes a stride."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import ceil_div, on_host
from tfops._core.op import one_call
from tfops._core.room import carry_longest, has_room
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    lengths_of,
    require_rows,
    same_outer_rows,
    splits_of,
    spoiled_if,
    with_innermost,
)
from tfops.raw._windows import Window, gained, with_gain


@dataclasses.dataclass(frozen=True)
class Growth:
    """Step `t` of a row goes to the places of the result that `window` reads for its output `t`.

    A row of `n` steps gives `n * stride + gain`, and `like` may ask for up to `n * stride + slack`.
    """

    window: Window
    gain: int
    slack: int

    @property
    def keeps_lengths(self) -> bool:
        return self.window.stride == 1 and self.gain == 0

    def output_length(self, length: Any) -> Any:
        """For an int or a tensor of lengths."""
        return gained(length * self.window.stride, self.gain)


class Rows(NamedTuple):
    splits: tf.Tensor
    total: tf.Tensor  # the number of slots


def lengthening(body: Callable[..., tf.Tensor]) -> Callable[..., tf.RaggedTensor]:
    """Turn `body(x, *weights, short rows, long rows, window)` into a function of ragged rows.

    That takes `(x, like, *weights, growth)`, where `like` may be None.
    """

    def rows_of(name: str, total: tf.Tensor, splits: tf.Tensor) -> Rows:
        return Rows(checked_splits(name, total, splits), total)

    @one_call(1, 1, 0)
    def whole(x: tf.Tensor, splits: tf.Tensor, *weights: tf.Tensor, growth: Growth) -> Any:
        short = rows_of("x", tf.shape(x)[0], splits)
        long = _grown(short, growth)
        return body(x, *weights, short, long, growth.window), long.splits

    @one_call(1, 1, 1, 0, 0)
    def cut(x: Any, own: Any, splits: Any, total: Any, *weights: Any, growth: Growth) -> tf.Tensor:
        short, long = rows_of("x", tf.shape(x)[0], own), rows_of("like", total, splits)
        splits, wrong = _within_slack(short.splits, long.splits, growth)
        return spoiled_if(wrong, body(x, *weights, short, Rows(splits, total), growth.window))

    def run(x: tf.RaggedTensor, like: Any, *weights: tf.Tensor, growth: Growth) -> tf.RaggedTensor:
        given = (x.flat_values, innermost_splits(x))
        if like is None:
            y = with_innermost(x, *whole(*given, *weights, growth=growth))
            carry_longest(given[1], innermost_splits(y), growth.output_length)
            return y
        long = innermost_splits(same_outer_rows("like", checks.ragged("like", like), x))
        total = tf.shape(like.flat_values)[0]
        return like.with_flat_values(cut(*given, long, total, *weights, growth=growth))

    return run


@on_host
def _grown(short: Rows, growth: Growth) -> Rows:
    stride = growth.window.stride
    message = (
        f"`x` must have at most {checks.MAX_STEPS // stride} steps, to be made {stride} times as "
        "long. Received: {}"
    )
    fits = short.total <= checks.MAX_STEPS // stride
    total = checks.require(short.total, fits, message, short.total)
    splits, total = checks.after(total, short.splits), total * stride
    if not growth.gain:
        return Rows(splits * stride, total)
    lengths = lengths_of(splits)
    if growth.gain > 0:
        lengths, total = with_gain(lengths, total, growth.gain)
    lengths = growth.output_length(lengths)
    return Rows(splits_of(lengths), total if has_room() else tf.reduce_sum(lengths))


@on_host
def _within_slack(short: tf.Tensor, long: tf.Tensor, growth: Growth) -> tuple[tf.Tensor, tf.Tensor]:
    """The `long` splits once they fit, and a flag for each row that doesn't."""
    stride, found, wanted = growth.window.stride, lengths_of(short), lengths_of(long)
    wrong = found < ceil_div(tf.maximum(wanted - growth.slack, 0), stride)  # which can't overflow
    message = (
        f"For `n` steps in `x`, a row of `like` must have at most `{stride} * n + {stride - 1}`, "
        "and any that `padding` adds. Received: row {} has {} steps in `like`, where the most is {}"
    )
    return require_rows(long, wrong, message, wanted, found * stride + growth.slack), wrong
