"""Checking arguments. An error names the argument, then the rule, then what was received."""

import math
import numbers
import re
from collections.abc import Collection, Sequence
from operator import getitem
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import beside, first_of, on_host
from tfops._core.room import extended, fitted, has_room, own_work

FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
MAX_STEPS = 2**28  # every index that a kernel derives from a step still fits in int32
MAX_ROWS = 2**24  # limits the work that a request of empty rows can cause


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    rule = f"of at least {low}" if high is None else f"from {low} to {high}"
    message = f"`{name}` must be an integer {rule}. Received: {name}={value!r}"
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if int(value) < low or (high is not None and int(value) > high):
        raise ValueError(message)
    return int(value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r}")
    return float(value)


def magnitude(name: str, value: Any, *, allow_zero: bool) -> float:
    result = number(name, value)
    if not 0 <= result < math.inf or (result == 0 and not allow_zero):
        rule = "0 or more" if allow_zero else "above 0"
        raise ValueError(f"`{name}` must be finite and {rule}. Received: {name}={value!r}")
    return result


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")
    return value


def dense(name: str, value: Any, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    """Convert a tensor, array, list or variable to a tensor of known rank."""
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"`{name}` must be a dense tensor. Received: a {type(value).__name__}")
    try:
        x = tf.convert_to_tensor(value, dtype_hint=None if tf.is_tensor(value) else dtype_hint)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a tensor or a rectangular array. "
            f"Received: a {type(value).__name__} ({error})"
        ) from None
    if x.shape.rank is None:
        raise ValueError(f"`{name}` must have a known rank. Received: shape {x.shape}")
    return x


def floats(name: str, x: Any) -> Any:
    if x.dtype not in FLOATS:
        raise TypeError(
            f"`{name}` must be float16, bfloat16, float32 or float64. Received: {x.dtype.name}"
        )
    return x


def weights(name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
    """Convert a weight. Arrays and lists take the input's `dtype`; tensors must have it."""
    x = dense(name, value, dtype)
    if x.dtype != dtype:
        raise TypeError(
            f"`{name}` must have the input's dtype, {dtype.name}. Received: {x.dtype.name}"
        )
    return x


def shaped(
    name: str, value: Any, dtype: tf.DType, shape: Sequence[int | None], meaning: str
) -> tf.Tensor:
    """`weights` of the given `shape`, in which None stands for any size above 0."""
    x = weights(name, value, dtype)
    if not (x.shape.num_elements() or 0 in shape) or not x.shape.is_compatible_with(shape):
        here = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"`{name}` must have shape {meaning}, here [{here}]. Received: shape {x.shape}"
        )
    return x


def ids(name: str, x: Any) -> Any:
    """Node ids, as int32 or int64."""
    if x.dtype not in (tf.int8, tf.int16, tf.int32, tf.int64):
        raise TypeError(
            f"`{name}` must hold signed integers; a `keras.Input` for it needs `dtype='int32'`. "
            f"Received: {x.dtype.name}"
        )
    return x if x.dtype == tf.int64 else on_host(tf.cast)(x, tf.int32)


def ragged(name: str, x: Any) -> tf.RaggedTensor:
    if not isinstance(x, tf.RaggedTensor):
        raise TypeError(
            f"`{name}` must be a `tf.RaggedTensor`; make one with `tf.ragged.constant(rows, "
            f"ragged_rank=1)` or `tf.RaggedTensor.from_tensor`. Received: a {type(x).__name__}"
        )
    return x


def ragged_batch(name: str, x: Any) -> tf.RaggedTensor:
    """Check for floats of shape `[rows, (steps), features...]`, with known features."""
    shape = ragged(name, x).flat_values.shape
    if not shape.rank or shape.rank < 2 or not shape[1:].is_fully_defined():
        raise ValueError(
            f"`{name}` must have shape [rows, (steps), features], with a fixed number of features; "
            "`tf.ragged.constant` leaves the features ragged unless it is given `ragged_rank=1`. "
            f"Received: shape {x.shape}, ragged_rank={x.ragged_rank}"
        )
    return floats(name, x)


def require(result: tf.Tensor, condition: tf.Tensor, message: str, *values: tf.Tensor) -> tf.Tensor:
    """Return `result` once `condition` holds, or else raise `InvalidArgumentError`.

    The integer `values` fill the `{}` fields of `message`. Call this outside the kernels: XLA drops
    assertions.
    """
    if tf.executing_eagerly():
        if not condition:
            text = message.format(*(np.asarray(value) for value in values))
            raise tf.errors.InvalidArgumentError(None, None, text)
        return result
    first, *others = (text.strip(" ,") for text in message.split("{}"))
    data = [first]
    for value, text in zip(values, others, strict=True):
        data += [value, text] if text else [value]
    # Unlike this op, `tf.debugging.Assert` adds a branch to the graph for any int64 data.
    check = on_host(tf.raw_ops.Assert)(condition=condition, data=data, summarize=10)
    constant = tf.get_static_value(result) is not None  # which must stay one, as it may be a size
    if not mode.current().convertible or result.dtype == tf.string or constant:
        return after(check, result)
    zero = on_host(tf.cast)(_zero_or_failure(after(check, condition)), result.dtype)
    return beside(result, tf.logical_or if result.dtype == tf.bool else tf.add)(result, zero)


@on_host
def _zero_or_failure(condition: tf.Tensor) -> tf.Tensor:
    """Converters drop assertions, but each one's `gather_nd` fails on an index past the end."""
    place = 2 - 2 * tf.cast(condition, tf.int32)
    return tf.reshape(tf.gather_nd([0, 1], tf.reshape(place, [1, 1])), [])


def after(check: Any, result: tf.Tensor) -> tf.Tensor:
    """Return `result` once the op or tensor `check` has run."""
    with tf.control_dependencies([check]):
        return beside(result, tf.identity)(result)


def same_sizes(result: tf.Tensor, found: tf.Tensor, wanted: tf.Tensor, message: str) -> tf.Tensor:
    """`require` that sizes which come from shapes are equal. They fill the fields of `message`.

    XLA knows such sizes, so there it refuses to compile, and names an op that states the rule.
    """
    fits = on_host(lambda: tf.reduce_all(tf.equal(found, wanted)))()
    if tf.executing_eagerly() or not mode.current().inside_xla:
        return require(result, fits, message, found, wanted)
    rule = "_".join(re.findall(r"[A-Za-z0-9_]+", message.split(". Received")[0]))
    return after(tf.ensure_shape(tf.zeros([tf.cast(~fits, tf.int32)]), [0], name=rule), result)


def row_splits(name: str, splits: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """Return `splits` once they are known to divide `total` values into rows."""
    # Not `total[None]`, for which OpenVINO 2026.5 gives another number.
    end = tf.cast(tf.reshape(total, [1]), splits.dtype)
    bounds = tf.concat([splits, end], 0)  # so that empty splits have a first entry to look at
    ordered = tf.reduce_all(bounds[:-1] <= bounds[1:])
    last = tf.concat([[-1], splits], 0)[-1]
    closed = tf.equal(bounds[0], 0) & tf.equal(last, tf.cast(total, splits.dtype))
    rows = tf.size(splits) - 1
    message = f"`{name}` must have at most {MAX_ROWS} rows. Received: {{}}"
    return require(
        require(splits, rows <= MAX_ROWS, message, rows),
        ordered & closed & (total <= MAX_STEPS),
        f"The row splits of `{name}` must start at 0, never decrease, and end at the number of "
        f"values, which is at most {MAX_STEPS}. Received: {{}} for {{}} values",
        splits,
        total,
    )


@on_host
def batch_size(name: str, rows: Any, steps: Any) -> list[Any]:
    """Return the sizes of a padded batch, as ints or int32, once they are within the limits."""
    message = (
        f"`{name}` must have at most {MAX_ROWS} rows, and at most {MAX_STEPS} steps with its "
        "padding. Received: {} rows of {} steps"
    )
    if isinstance(rows, int) and isinstance(steps, int):
        if rows > MAX_ROWS or max(rows, 1) * steps > MAX_STEPS:
            raise ValueError(message.format(rows, steps))
        return [rows, steps]
    rows, steps = tf.cast(rows, tf.int64), tf.cast(steps, tf.int64)
    fits = (rows <= MAX_ROWS) & (steps <= MAX_STEPS) & (rows * steps <= MAX_STEPS)
    return [tf.cast(require(x, fits, message, rows, steps), tf.int32) for x in (rows, steps)]


def padded_size(name: str, x: tf.Tensor) -> list[Any]:
    """`batch_size` of `[rows, steps, ...]`. Work that uses the results waits for the check."""
    found = x.shape[:2].as_list()
    if None in found:
        whole = tf.shape(x, tf.int64)
        found = [on_host(getitem)(whole, i) if n is None else n for i, n in enumerate(found)]
    return batch_size(name, *found)


def same_steps(name: str, x: Any, like: Any, like_name: str) -> Any:
    """Return `x` once it is known to have the rows and steps of `like`."""
    rule = f"`{name}` must have the rows and steps of {like_name}"
    ranks = [y.ragged_rank if isinstance(y, tf.RaggedTensor) else 0 for y in (x, like)]
    if ranks[0] != ranks[1] or x.shape.rank < 2:
        forms = ["ragged" if rank else "dense" for rank in ranks]
        raise ValueError(
            f"{rule}. Received: {forms[0]} shape {x.shape} for {forms[1]} shape {like.shape}"
        )
    if not ranks[0]:
        if x.shape[:2].is_fully_defined() and x.shape[:2].as_list() == like.shape[:2].as_list():
            return x
        return same_sizes(
            x, tf.shape(x)[:2], tf.shape(like)[:2], rule + ". Received: {} instead of {}"
        )
    if all(a is b for a, b in zip(x.nested_row_splits, like.nested_row_splits, strict=True)):
        return x
    values = x.flat_values
    message = rule + ". Received: row splits {} instead of {}, which first differ in row {}"
    with own_work():
        for level, splits in enumerate(
            zip(x.nested_row_splits, like.nested_row_splits, strict=True)
        ):
            if level and has_room():
                splits = tuple(extended(y, tf.maximum(*map(tf.size, splits))) for y in splits)
            fits, row = _compared(*splits)
            values = require(values, fits, message, *splits, row)
        if has_room():
            return like.with_flat_values(fitted(values, like.flat_values))
    return x.with_flat_values(values)


@on_host
def _compared(*splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether two vectors of row splits are equal, and otherwise the first row that differs."""
    found, wanted = (tf.cast(x, tf.int64) for x in splits)
    size = tf.minimum(tf.size(found), tf.size(wanted))
    first = first_of(tf.not_equal(found[:size], wanted[:size]))
    return tf.equal(tf.size(found), tf.size(wanted)) & tf.equal(first, size), first - 1
