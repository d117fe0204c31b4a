"""Making rows longer, by the transpose of an op that shortens them by a stride.

The long rows are the input of that op, so its windows say which steps belong together.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, sizes, widened
from tfops._core.op import Op, one_call
from tfops._core.packing import pick
from tfops._core.room import carry_longest, ragged_op
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    lengths_of,
    require_rows,
    same_outer_rows,
    slots_of,
    splits_of,
    spoiled_if,
    with_innermost,
)
from tfops.raw._windows import MAX_REACH, Window


@ragged_op
def sequence_up_sampling(
    x: tf.RaggedTensor, size: int = 2, like: tf.RaggedTensor | None = None
) -> tf.RaggedTensor:
    """Keras's `UpSampling1D` on each innermost row alone.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        size: How many times each step is repeated.
        like: As for `sequence_conv_transpose`.

    Returns:
        `[rows, (steps * size), ...]`, or the rows of `like`.

    >>> x, like = tf.ragged.constant([[1, 2], [3]]), tf.ragged.constant([[0, 0, 0], [0, 0]])
    >>> tfops.raw.sequence_up_sampling(x, 2, like).to_list()
    [[1, 1, 2], [3, 3]]
    """
    size = checks.integer("size", size, 1, MAX_REACH)
    repeat = _repeat_all if like is None else _repeat_cut
    return repeat(checks.ragged("x", x), like, window=Window(size, 0, size, 1))


def lengthening(body: Callable[..., tf.Tensor]) -> Callable[..., tf.RaggedTensor]:
    """Turn `body(x, *weights, long splits, their total, window)` into a function of ragged rows.

    That takes `(x, like, *weights, window)`. With no `like`, each row grows by the stride.
    """

    @one_call(1, 1, 0)
    def whole(x: tf.Tensor, splits: tf.Tensor, *weights: tf.Tensor, window: Window) -> Any:
        steps = tf.shape(x)[0]
        splits, total = _multiplied(checked_splits("x", steps, splits), steps, window.stride)
        return body(x, *weights, splits, total, window), splits

    @one_call(1, 1, 1, 0, 0)
    def cut(x: Any, own: Any, splits: Any, total: Any, *weights: Any, window: Window) -> tf.Tensor:
        own, splits = (
            checked_splits("x", tf.shape(x)[0], own),
            checked_splits("like", total, splits),
        )
        splits, wrong = _matched(own, splits, window)
        return spoiled_if(wrong, body(x, *weights, splits, total, window))

    def run(x: tf.RaggedTensor, like: Any, *weights: tf.Tensor, window: Window) -> tf.RaggedTensor:
        given = (x.flat_values, innermost_splits(x))
        if like is None:
            y = with_innermost(x, *whole(*given, *weights, window=window))
            carry_longest(given[1], innermost_splits(y), lambda n: n * window.stride)
            return y
        long = innermost_splits(same_outer_rows("like", checks.ragged("like", like), x))
        total = tf.shape(like.flat_values)[0]
        return like.with_flat_values(cut(*given, long, total, *weights, window=window))

    return run


@on_host
def _multiplied(splits: tf.Tensor, total: tf.Tensor, stride: int) -> tuple[tf.Tensor, tf.Tensor]:
    message = (
        f"`x` must have at most {checks.MAX_STEPS // stride} steps, to be made {stride} times as "
        "long. Received: {}"
    )
    total = checks.require(total, total <= checks.MAX_STEPS // stride, message, total)
    return checks.after(total, splits) * stride, total * stride


@on_host
def _matched(short: tf.Tensor, long: tf.Tensor, window: Window) -> tuple[tf.Tensor, tf.Tensor]:
    """The `long` splits once they fit, and a flag for each row that doesn't."""
    found, wanted = lengths_of(short), lengths_of(long)
    wrong = tf.not_equal(found, window.output_length(wanted))
    message = (
        f"The length of each row of `x` must be its length in `like` divided by {window.stride}, "
        "rounded up. Received: row {} has {} steps in `x` and {} in `like`"
    )
    return require_rows(long, wrong, message, found, wanted), wrong


@lengthening
def _repeat_all(x: tf.Tensor, splits: tf.Tensor, total: tf.Tensor, window: Window) -> tf.Tensor:
    """Repeat every step. When no row is cut short, this doesn't need the splits."""
    x = checks.after(total, x)
    if not x.dtype.is_floating:
        return on_host(_copies)(x, total, size=window.stride)
    return Op(_copies, _sum_of_copies)(x, layout=(total,), size=window.stride)


def _copies(x: tf.Tensor, total: tf.Tensor, *, size: int) -> tf.Tensor:
    copies = tf.tile(tf.expand_dims(x, 1), [1, size] + [1] * (x.shape.rank - 1))
    return tf.reshape(copies, [total, *sizes(x)[1:]])


def _sum_of_copies(g: tf.Tensor, x: tf.Tensor, total: tf.Tensor, *, size: int) -> tf.Tensor:
    copies = tf.reshape(widened(g), [tf.shape(x)[0], size, *sizes(x)[1:]])
    return tf.cast(tf.reduce_sum(copies, 1), x.dtype)


@lengthening
def _repeat_cut(x: tf.Tensor, splits: tf.Tensor, total: tf.Tensor, window: Window) -> tf.Tensor:
    return pick(x, _sources(splits, total, tf.shape(x)[0], window))


@on_host
def _sources(splits: tf.Tensor, total: tf.Tensor, steps: tf.Tensor, window: Window) -> tf.Tensor:
    """The step that each slot repeats. Filler may run past the last."""
    slots, firsts = slots_of(splits, total), splits_of(window.output_length(lengths_of(splits)))
    return tf.minimum(tf.gather(firsts, slots.row) + slots.step // window.stride, steps)
