"""The CTC loss of Graves et al. (2006), for ragged logits and labels.

A row with the labels `a b` has the *states* `_ a _ b _`, where `_` is the blank. A path takes one
state for each frame. From one frame to the next it stays, moves on by one, or skips a blank between
two labels that differ. The loss is minus the log of the summed probability of all the paths.

The states of all the rows lie end to end in one vector, and a loop goes through the frames. Once a
row's frames have run out, its paths wait in its last state, so every row ends there in the last
turn. All probabilities are held as their logs.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, take, with_shape
from tfops._core.op import Op, one_call
from tfops._core.room import has_room, length_bound, ragged_op
from tfops._core.rows import (
    checked_splits,
    lengths_of,
    require_none,
    require_rows,
    slots_of,
    splits_of,
)

NEVER = -1e30  # stands for the log of 0, whose differences would be NaN


class Moves(NamedTuple):
    """For each state, the ways in which a path can come to it."""

    starts: tf.Tensor  # whether it is the first of its row, which nothing moves on to
    skips: tf.Tensor  # whether a path may skip the state before it


class States(NamedTuple):
    """One entry for each state. Any filler counts as rows of one state and no frames."""

    symbol: tf.Tensor
    row: tf.Tensor
    first_frame: tf.Tensor  # the slot at which its row's frames begin
    frames: tf.Tensor  # how many its row has
    forward: Moves
    backward: Moves  # with the frames and the states in reverse, so that `starts` is the last


@ragged_op
def ctc_loss(labels: tf.RaggedTensor, logits: tf.RaggedTensor, blank: int) -> tf.Tensor:
    """`[rows]`, from `[rows, (labels)]` and `[rows, (frames), classes]`, float32 or float64.

    Where a check can't raise, a row that fails it gives NaN, and no gradient.
    """
    found, wanted = (tf.size(x.row_splits) - 1 for x in (labels, logits))
    message = "`y_true` must have as many rows as `y_pred`. Received: {} for {} rows"
    own = checks.same_sizes(labels.row_splits, found, wanted, message)
    total = tf.shape(logits.values)[0]
    longest = [tf.cast(length_bound(logits.row_splits, total), tf.int32)] if has_room() else []
    return _loss(logits.values, logits.row_splits, labels.values, own, *longest, blank=blank)


@one_call(1, 1, 1, 1)
def _loss(
    logits: tf.Tensor,
    splits: tf.Tensor,
    labels: tf.Tensor,
    own: tf.Tensor,
    *longest: tf.Tensor,
    blank: int,
) -> tf.Tensor:
    splits = checked_splits("y_pred", tf.shape(logits)[0], splits)
    own = checked_splits("y_true", tf.size(labels), own)
    states, last, wrong = _states(splits, labels, own, logits.shape[1], blank)
    turns = _turns(splits, *longest)
    scores = _scores(tf.nn.log_softmax(logits), states, turns)
    likelihood = Op(_forward, _backward)(scores, layout=(states, last))
    loss = tf.where(likelihood < NEVER / 2, tf.constant(math.inf, logits.dtype), 0 - likelihood)
    return tf.where(wrong, tf.constant(math.nan, logits.dtype), loss)


@on_host
def _turns(splits: tf.Tensor, *longest: tf.Tensor) -> tf.Tensor:
    """One more than the longest row has frames, so that every path can reach its last state."""
    return 1 + (longest[0] if longest else tf.reduce_max(tf.pad(lengths_of(splits), [[0, 1]])))


@on_host
def _states(
    splits: tf.Tensor, labels: tf.Tensor, own: tf.Tensor, classes: int, blank: int
) -> tuple[States, tf.Tensor, tf.Tensor]:
    """The states, the last state of each row, and a flag for each row that fails a check."""
    labels, repeats, wrong = _checked(labels, own, lengths_of(splits), classes, blank)
    count, rows = tf.size(labels), tf.size(own) - 1
    bounds = 2 * own + tf.range(rows + 1)
    slots = slots_of(bounds, 2 * count + rows)
    is_label = tf.equal(slots.step % 2, 1) & (slots.length > 0)
    label = tf.where(is_label, tf.gather(own, slots.row) + slots.step // 2, count)
    skips = is_label & (slots.step > 1) & ~take(repeats, label)
    states = States(
        take(labels, label, blank),
        slots.row,
        tf.gather(splits, slots.row),
        take(lengths_of(splits), slots.row),
        Moves(tf.equal(slots.step, 0) | tf.equal(slots.length, 0), skips),
        Moves(slots.step >= slots.length - 1, tf.pad(skips, [[0, 2]])[2:]),
    )
    return states, bounds[1:] - 1, wrong


def _checked(
    labels: tf.Tensor, own: tf.Tensor, frames: tf.Tensor, classes: int, blank: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The labels once they fit, whether each repeats the one before, and the rows at fault."""
    slots = slots_of(own, tf.size(labels))

    def per_row(flags: tf.Tensor) -> tf.Tensor:
        return lengths_of(tf.gather(splits_of(tf.cast(flags, tf.int32)), own))

    unknown = (slots.length > 0) & ((labels < 0) | (labels >= classes) | tf.equal(labels, blank))
    labels = require_none(
        labels,
        unknown,
        f"The labels in `y_true` must be from 0 to {classes - 1}, and not the blank, which "
        f"`blank_index` makes {blank}. In a dense `y_true`, -1 or the blank may pad a row's ends. "
        "Received: row {} has the label {}",
        *(slots.row, labels),
    )
    labels = tf.cast(tf.clip_by_value(labels, 0, classes - 1), tf.int32)
    repeats = (slots.step > 0) & tf.equal(labels, tf.pad(labels, [[1, 0]])[:-1])
    needed = lengths_of(own) + per_row(repeats)
    message = (
        "Each row of `y_pred` must have a frame for each of its labels, and one more between equal "
        "labels. Use a smaller stride, or leave the example out. "
        "Received: row {} has {} frames, and its labels need {}"
    )
    labels = require_rows(labels, needed > frames, message, frames, needed)
    return labels, repeats, (needed > frames) | (per_row(unknown) > 0)


def _scores(log_probabilities: tf.Tensor, states: States, turns: tf.Tensor) -> tf.Tensor:
    """`[turns, states]`: the log of the probability of each state's symbol in each frame."""
    # Two frames follow the real ones: one for waiting, and one for what can't happen.
    total, classes = tf.shape(log_probabilities, tf.int64)[0], log_probabilities.shape[1]
    extra = tf.constant([[0.0] * classes, [NEVER] * classes], log_probabilities.dtype)
    table = tf.where(log_probabilities < NEVER, extra[1], log_probabilities)
    table = tf.reshape(tf.concat([table, extra], 0), [-1])  # which also makes the gradient dense
    # These are int64, which a GPU keeps for itself, and which holds the place of any logit.
    first, frames, symbol = (
        tf.cast(x, tf.int64) for x in (states.first_frame, states.frames, states.symbol)
    )
    turn = tf.cast(on_host(tf.range)(turns), tf.int64)[:, None]
    after = tf.where(states.backward.starts, total, total + 1) * classes
    return tf.gather(
        table, tf.where(turn < frames, turn * classes + (first * classes + symbol), after)
    )


def _forward(scores: tf.Tensor, states: States, last: tf.Tensor) -> tf.Tensor:
    """The log of each row's likelihood."""
    return tf.gather(_walk(scores, states.forward, keep=False), last)


def _backward(g: tf.Tensor, scores: tf.Tensor, states: States, last: tf.Tensor) -> tf.Tensor:
    """The gradient of a score is the share of its row's likelihood that passes through it.

    One loop walks the frames in both directions, as two batches of states side by side.
    """
    pairs = zip(states.forward, states.backward, strict=True)
    moves = Moves(*(tf.concat([own, other[::-1]], 0) for own, other in pairs))
    arriving = _walk(tf.concat([scores, tf.reverse(scores, [0, 1])], 1), moves, keep=True)
    before, after = tf.split(arriving, 2, 1)
    through = before + scores + tf.reverse(after, [0, 1])
    likelihood = take(tf.gather(through[-1], last), states.row)
    # The limit matters only in a row with no path, whose gradient must stay finite.
    return tf.exp(tf.minimum(through - likelihood, 1.0)) * take(g, states.row)


def _walk(scores: tf.Tensor, moves: Moves, keep: bool) -> tf.Tensor:
    """The paths that end in each state, or with `keep`, that come to it in each turn."""
    turns, never = tf.shape(scores)[0], tf.constant(NEVER, scores.dtype)

    def one_turn(turn: tf.Tensor, paths: tf.Tensor, kept: list[tf.TensorArray]) -> list[tf.Tensor]:
        earlier = tf.pad(paths, [[2, 0]])
        moved = tf.where(moves.starts, never, earlier[1:-1])
        skipped = tf.where(moves.skips, earlier[:-2], never)
        most = tf.stop_gradient(tf.maximum(tf.maximum(paths, moved), skipped))
        terms = [tf.exp(x - most) for x in (paths, moved, skipped)]
        arriving = most + tf.math.log(tf.add_n(terms))
        paths = with_shape(arriving + tf.gather(scores, turn), paths.shape)
        return [turn + 1, paths, [x.write(turn, arriving) for x in kept]]

    first = with_shape(tf.where(moves.starts, tf.zeros_like(never), never), scores.shape[1:])
    kept = [tf.TensorArray(scores.dtype, turns, element_shape=first.shape)] if keep else []
    _, paths, kept = tf.while_loop(
        lambda *_: True, one_turn, [tf.constant(0), first, kept], maximum_iterations=turns
    )
    return kept[0].stack() if keep else paths
