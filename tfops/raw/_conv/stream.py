"""Carrying a convolution on from a state, which holds the last inputs of each row.

Each row's state is laid before its steps, where the windows read it in place of padding. The end of
that longer row is the new state.
"""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, resized, take
from tfops._core.op import one_call
from tfops._core.packing import pick
from tfops._core.room import carry_longest, has_room
from tfops._core.rows import (
    checked_splits,
    innermost_splits,
    lengths_of,
    outer_rows,
    require_rows,
    slots_of,
    spoiled_if,
    with_innermost,
)


def last_steps(x: tf.RaggedTensor, padding: tf.Tensor) -> Any:
    """The state after the first piece. Before each row lies the same `padding`."""
    return with_innermost(x, _last_steps(x.flat_values, innermost_splits(x), padding), None)


@one_call(1, 1, 0)
def _last_steps(x: tf.Tensor, splits: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
    total = tf.shape(x)[0]
    sources = _ends(checked_splits("x", total, splits), total, padding.shape[0])
    found = pick(tf.concat([x, padding], 0), sources, in_range=True)
    return tf.reshape(found, [tf.size(splits) - 1, *padding.shape])


@on_host
def _ends(splits: tf.Tensor, total: tf.Tensor, past: int) -> tf.Tensor:
    """Where the `past` last steps of each row lie, with the padding after the `total` steps."""
    _, room = checks.batch_size("return_state", tf.size(splits) - 1, past)
    begin, steps = splits[:-1, None], (lengths_of(splits) - room)[:, None] + tf.range(past)
    return tf.reshape(steps + tf.where(steps < 0, total + past, begin), [-1])


def continued(x: tf.RaggedTensor, state: Any, past: int, stride: int = 1) -> list[Any]:
    """The longer rows, and the new state. The lengths of `x` must be multiples of `stride`."""
    given = innermost_splits(x)
    values, splits, state = _continued(x.flat_values, given, _check(x, state, past), stride=stride)
    longer = with_innermost(x, values, splits)
    carry_longest(given, innermost_splits(longer), lambda n: n + past)
    return [longer, with_innermost(x, state, None)]


def trimmed(y: tf.RaggedTensor, x: tf.RaggedTensor, factor: int = 1) -> tf.RaggedTensor:
    """`y`, which is `factor` times as long as the piece `x`, without the filler of its state."""
    slots = tf.shape(x.flat_values)[0] * factor
    values = resized(y.flat_values, slots) if has_room() else y.flat_values
    if factor == 1:
        return x.with_flat_values(values)
    return with_innermost(y, values, innermost_splits(y))


def _check(x: tf.RaggedTensor, state: Any, past: int) -> tf.Tensor:
    """The state of each innermost row."""
    if x.ragged_rank > 1:
        like = "the outer rows of `x`"
        state = checks.same_steps("initial_state", state, outer_rows(x), like).flat_values
    state = checks.weights("initial_state", state, x.dtype)
    if state.shape.rank != 3 or state.shape[1:].as_list() != [past, x.shape[-1]]:
        raise ValueError(
            "`initial_state` must have shape [rows, steps that the window reaches back, features], "
            f"here [rows, {past}, {x.shape[-1]}]. Received: shape {state.shape}"
        )
    return state


@one_call(1, 1, 1)
def _continued(x: tf.Tensor, splits: tf.Tensor, state: tf.Tensor, *, stride: int) -> Any:
    rows, total, (past, features) = tf.size(splits) - 1, tf.shape(x)[0], state.shape[1:]
    message = "`initial_state` must have an entry for each row. Received: {} for {} rows"
    splits = checked_splits("x", total, splits)
    splits = checks.same_sizes(splits, tf.shape(state)[0], rows, message)
    if stride > 1:
        splits, wrong = _in_whole_strides(splits, stride)
        x = spoiled_if(wrong, x)
    longer, sources, ends = _layout(splits, total, past)
    table = tf.concat([x, tf.reshape(state, [-1, features]), tf.zeros([1, features], x.dtype)], 0)
    steps, state = (pick(table, places, in_range=True) for places in (sources, ends))
    return steps, longer, tf.reshape(state, [rows, past, features])


@on_host
def _in_whole_strides(splits: tf.Tensor, stride: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The `splits` once they fit, and a flag for each row that doesn't."""
    lengths = lengths_of(splits)
    wrong = lengths % stride > 0
    message = (
        f"With `initial_state`, the length of each row must be a multiple of the stride, {stride}. "
        "Keep the steps that are left over for the next piece, and pad the last piece with zeros. "
        "Received: row {} has {} steps"
    )
    return require_rows(splits, wrong, message, lengths), wrong


@on_host
def _layout(splits: tf.Tensor, total: tf.Tensor, past: int) -> list[tf.Tensor]:
    """The longer rows' splits, and where their steps and those of the new state come from.

    The old state lies after the `total` steps, and then come zeros for filler.
    """
    rows = tf.size(splits) - 1
    _, room = checks.batch_size("initial_state", rows, past)
    longer = splits + tf.range(rows + 1) * room
    slots = slots_of(longer, total + rows * room)
    old = total + slots.step + slots.row * past
    sources = tf.where(slots.step < past, old, take(splits, slots.row) + slots.step - past)
    if has_room():
        sources = tf.where(slots.row < rows, sources, total + rows * past)
    ends = tf.reshape(longer[1:, None] + tf.range(-past, 0), [-1])
    return [longer, sources, tf.gather(sources, ends)]
