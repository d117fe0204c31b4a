"""A causal convolution that carries on from a state: the last inputs of each row.

Each row's state is laid before its steps. The windows that fit in that are the causal ones, and its
end is the new state.
"""

import dataclasses

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, resized
from tfops._core.rows import checked_splits, slots_of, spread
from tfops._core.spare_row import has_spare_row
from tfops._core.tracing import one_call
from tfops._ops.conv import convolve_rows
from tfops._ops.picking import pick
from tfops._ops.window import Window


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
    return resized(y, total) if has_spare_row() else y, new_state


@on_host
def _layout(splits: tf.Tensor, total: tf.Tensor, past: int, own_states: bool) -> list[tf.Tensor]:
    """The longer rows' splits, where their steps come from, and the slots of the new state."""
    rows = tf.size(splits) - 1
    _, room = checks.batch_size("initial_state", rows, past)
    longer = splits + tf.range(rows + 1) * room
    slots = slots_of(longer, total + rows * room)
    old = total + slots.step + (slots.row * past if own_states else 0)
    sources = tf.where(slots.step < past, old, spread(splits, slots.row) + slots.step - past)
    return [longer, sources, tf.reshape(longer[1:, None] + tf.range(-past, 0), [-1])]
