"""A reshape that knows when it keeps the rows of a ragged batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host
from tfops._core.op import Op, no_autograph
from tfops._core.room import closed, opened, own_work

_RESHAPE = Op(tf.reshape, lambda g, x, target: tf.reshape(g, tf.shape(x)))


@no_autograph
def reshape(x: Any, shape: Sequence[int]) -> tf.Tensor | tf.RaggedTensor:
    """Give `x` a new shape without copying it.

    A ragged `x` is read as its flat values, `[total steps, ...]`. If a step keeps its size, the
    result keeps the rows and is ragged; otherwise it is dense. A shape such as `[5, -1]` leaves the
    size of a step open, so in a graph with an unknown total it is dense: write `[0, -1]` for rows.

    Args:
        x: A tensor or a ragged batch, of any dtype.
        shape: The new sizes. One may be -1, which is inferred, and 0 copies that dimension of `x`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.zeros([3, 6]), [1, 2])
    >>> tfops.raw.reshape(x, [-1, 2, 3]).shape
    TensorShape([2, None, 2, 3])
    >>> tfops.raw.reshape(x, [-1, 2]).shape
    TensorShape([9, 2])
    """
    is_ragged = isinstance(x, tf.RaggedTensor)
    values, shape = (
        checks.dense("x", x.flat_values if is_ragged else x),
        check_shape("shape", shape),
    )
    sizes = infer_sizes("shape", shape, values.shape.as_list())
    keeps_rows = is_ragged and (shape[0] == 0 or _same_step(values.shape.as_list(), sizes))
    if keeps_rows:
        values = opened(x).flat_values
    with own_work():
        result = _RESHAPE(values, layout=(_target(values, shape, sizes),))
    result.set_shape(sizes)
    return closed(x.with_flat_values(result)) if keeps_rows else result


def check_shape(name: str, shape: Any) -> list[int]:
    if isinstance(shape, np.ndarray):
        shape = shape.tolist()
    if not isinstance(shape, Sequence | tf.TensorShape) or isinstance(shape, str):
        raise TypeError(f"`{name}` must be a list of integers. Received: {name}={shape!r}")
    sizes = [checks.integer(f"{name}[{i}]", size, -1) for i, size in enumerate(shape)]
    if not sizes or sizes.count(-1) > 1:
        raise ValueError(
            f"`{name}` must have at least one entry, and at most one -1. Received: {name}={sizes}"
        )
    return sizes


def infer_sizes(name: str, shape: list[int], old: Sequence[int | None]) -> list[int | None]:
    """The sizes that `shape` gives a tensor of shape `old`, as far as they are known."""
    received = f"Received: {name}={shape} for shape {tuple(old)}"
    if 0 in shape[len(old) :]:
        raise ValueError(f"A 0 in `{name}` must have a dimension to copy. {received}")
    # Copied dimensions cancel, whether or not they are known.
    moved = [size for i, size in enumerate(old) if i >= len(shape) or shape[i] != 0]
    known = math.prod(size for size in moved if size is not None)
    given = math.prod(size for size in shape if size > 0)
    if None in moved:
        inferred, fits = None, -1 in shape or (known > 0 and given % known == 0)
    else:
        inferred, fits = known // given, known % given == 0 if -1 in shape else known == given
    if not fits:
        raise ValueError(f"`{name}` must keep the number of elements. {received}")
    return [old[i] if size == 0 else inferred if size < 0 else size for i, size in enumerate(shape)]


def _target(x: tf.Tensor, shape: list[int], sizes: list[int | None]) -> Any:
    """`sizes`, with the unknown ones worked out and checked when the graph runs."""
    if None not in sizes and x.shape.is_fully_defined():
        return sizes
    return _checked_target(tf.shape(x, tf.int64), shape)


@on_host
def _checked_target(old: tf.Tensor, shape: list[int]) -> tf.Tensor:
    moved = [old[i] for i in range(old.shape[0]) if i >= len(shape) or shape[i] != 0]
    count = math.prod(moved, start=tf.constant(1, tf.int64))
    given = math.prod(size for size in shape if size > 0)
    # From a constant target, the graph optimizer would infer the input and drop the check.
    free = shape.index(-1 if -1 in shape else max(shape))
    target = [old[i] if n == 0 else n for i, n in enumerate(shape)]
    if shape[free]:
        target[free] = count // given * abs(shape[free])
    return checks.require(
        tf.stack([tf.cast(size, tf.int32) for size in target]),
        tf.equal(count % given, 0) if -1 in shape else tf.equal(count, given),
        f"`shape` must keep the number of elements. Received: shape={shape} for shape {{}}",
        old,
    )


def _same_step(old: list[Any], new: list[Any]) -> bool:
    return None not in old[1:] + new[1:] and math.prod(old[1:]) == math.prod(new[1:])
