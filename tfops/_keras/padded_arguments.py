"""The arguments of `OnPadded`, in the form that its layer gets them."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host
from tfops._core.packing import pad_rows, padding_mask
from tfops._core.rows import lengths_of, outer_rows
from tfops._keras.arguments import Arguments
from tfops._keras.following import Masked
from tfops._keras.quirks.masks import with_mask
from tfops._keras.shapes import is_ragged
from tfops._keras.steps import Steps


def padded_arguments(given: Arguments, first: Steps, in_place: bool) -> dict[int, Masked]:
    """Each tensor, by its id. The real steps come first, unless they must stay `in_place`."""
    padded = {id(given.first): _padded(first, in_place)}
    for x in given.tensors:
        if id(x) not in padded:
            padded[id(x)] = _beside(first, x, given.mask(x), in_place)
    if pair := given.key_and_value():
        (key, key_mask), (_, value_mask) = (padded[id(x)] for x in pair)
        if key_mask is not None and value_mask is not None:
            padded[id(pair[0])] = with_mask(_as_many(key, key_mask, value_mask), key_mask), key_mask
    return padded


def must_stay_in_line(given: Arguments) -> bool:
    """Whether masked steps keep their places, since another argument may go with them step by step.

    A recurrent state is not such an argument. If a key or a value is ragged, its steps are at the
    front, so those of the other must move there too.
    """
    several = len(given.tensors) - len(given.named("initial_state")) > 1
    return several and not any(map(is_ragged, given.key_and_value() or ()))


def _as_many(key: tf.Tensor, *masks: tf.Tensor) -> tf.Tensor:
    """Return `key` once each row is known to have as many keys as values."""

    @on_host
    def compare() -> list[tf.Tensor]:
        keys, values = (tf.reduce_sum(tf.cast(mask, tf.int32), 1) for mask in masks)
        return [tf.reduce_all(tf.equal(keys, values)), keys, values]

    fits, *lengths = compare()
    message = "`key` must have as many steps in each row as `value`. Received: {} instead of {}"
    return tf.identity(checks.require(key, fits, message, *lengths))


def _padded(steps: Steps, in_place: bool) -> Masked:
    """Padding goes up to the longest row, or under XLA to the length that the batch came with."""
    rows = steps.rows
    if in_place and steps.padded and steps.inputs.shape[1] != 0:
        x, size = steps.restore(rows.flat_values), tf.shape(steps.inputs)[:2]
        real = on_host(
            lambda: tf.ones(size, tf.bool) if steps.mask is None else tf.cast(steps.mask, tf.bool)
        )()
        return with_mask(x, real), real
    if steps.spare:
        width = tf.maximum(tf.shape(steps.inputs)[1], 1)
        real = tf.range(width) < lengths_of(rows.row_splits)[:-1, None]
    else:
        real = padding_mask(rows, least=1)
    return with_mask(pad_rows(rows.flat_values, real, spare=steps.spare), real), real


def _beside(first: Steps, x: Any, mask: Any, in_place: bool) -> Masked:
    """What the layer gets for a later argument, and its mask."""
    levels = first.rows.ragged_rank
    if not is_ragged(x) and mask is None and levels == 1:
        return x, None
    name, like = "arguments", "the first argument's outer levels"
    if getattr(x, "ragged_rank", 1) < levels:  # it has no steps
        return checks.same_steps(name, x, outer_rows(first.rows), like).flat_values, None
    steps = Steps(x, mask, keep_shapes=first.spare)
    rows = steps.rows
    if levels > 1:
        ends = checks.same_steps(name, outer_rows(rows), outer_rows(first.rows), like).flat_values
        values = checks.after(ends, rows.flat_values)
    elif rows.ragged_rank > 1:
        raise ValueError(
            f"`{name}` must be nested as the first argument is. Received: shape {rows.shape}"
        )
    else:
        message = (
            f"`{name}` must have as many rows as the first argument. Received: {{}} instead of {{}}"
        )
        values = checks.same_sizes(rows.values, steps.row_count, first.row_count, message)
    steps.rows = rows.with_flat_values(values)
    return _padded(steps, in_place)
