"""Where index work runs, and the ways to pick rows that suit each place where a graph may run."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core import mode

P = ParamSpec("P")
R = TypeVar("R")


def on_host(function: Callable[P, R]) -> Callable[P, R]:
    """Keep index work on the CPU.

    A GPU holds int32 tensors on the host, yet has device kernels for some ops on them, so left to
    itself it copies them to and fro at every few steps. Give the function sizes, and no features:
    `tf.shape(x)` on the host copies all of `x` there.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        now = mode.current()
        if now.on_cpu or now.inside_xla:
            return function(*args, **kwargs)
        with tf.device("CPU:0"):
            return function(*args, **kwargs)

    return run


def beside(x: tf.Tensor, function: Callable[P, R]) -> Callable[P, R]:
    """`function`, to run where `x` lives: features on the device, and all else on the host."""
    return function if x.dtype.is_floating else on_host(function)


def sizes(x: tf.Tensor) -> list[Any]:
    """The size of each axis of `x`: an int if it is known, which saves ops, or else a tensor."""
    return [tf.shape(x)[axis] if n is None else n for axis, n in enumerate(x.shape)]


def with_shape(x: tf.Tensor, shape: Any) -> tf.Tensor:
    """Declare the shape of `x`. Forward mode fails on `tf.ensure_shape` in a graph."""
    x.set_shape(shape)
    return x


def aligned(x: tf.Tensor, rank: int) -> tf.Tensor:
    """`x` with axes of size 1 added at the end, so that it broadcasts along the first axes."""
    return x[(..., *[None] * (rank - x.shape.rank))]


def ceil_div(count: Any, size: Any) -> Any:
    """`count / size` rounded up, for ints or tensors. A size of 1 adds no op to a graph."""
    return count if isinstance(size, int) and size == 1 else (count + (size - 1)) // size


def gather(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather` of features.

    Nested accumulators fail on a sparse derivative. With indices of rank 3 or more, `gather_nd` and
    `scatter_nd` have none.
    """
    if mode.current().forward and x.dtype.is_floating:
        return tf.gather_nd(x, tf.expand_dims(indices[None], -1))[0]
    return tf.gather(x, indices)


def scatter_sum(x: tf.Tensor, ids: tf.Tensor, count: Any) -> tf.Tensor:
    """`unsorted_segment_sum` for use in a `cond`, where tf2onnx must be told the ranks."""
    now = mode.current()
    if now.forward and x.dtype.is_floating:  # see `gather`
        return tf.scatter_nd(ids[:, None, None], x[:, None], [count, *sizes(x)[1:]])
    if now.portable:
        x, ids = tf.reshape(x, sizes(x)), tf.reshape(ids, [-1])
    return tf.math.unsorted_segment_sum(x, ids, count)


def unless_finite(x: tf.Tensor, careful: Callable[[], R], plain: Callable[[], R]) -> R:
    """Return `plain()` if all of `x` is finite, and otherwise `careful()`.

    `careful` must be right for finite values too.
    """
    now = mode.current()
    if now.straight or now.inside_xla:
        return careful()
    return tf.cond(tf.abs(tf.reduce_sum(tf.stop_gradient(x))) <= x.dtype.max, plain, careful)


def places_or_all(wanted: tf.Tensor) -> tf.Tensor:
    """The places where `wanted` is true, or all places in a graph that XLA may compile whole."""
    if mode.current().fixed_shapes:
        return tf.range(tf.size(wanted))
    # Not `tf.where(wanted)`, which gives wrong values if a caller compiles this graph once saved.
    kept = tf.cast(wanted, tf.int32)
    count = tf.reduce_sum(kept)
    places = tf.where(wanted, tf.cumsum(kept, exclusive=True), count)
    return scatter_sum(tf.range(tf.size(kept)) * kept, places, count + 1)[:-1]


def first_of(flags: tf.Tensor) -> tf.Tensor:
    """The index of the first true flag, or the number of flags if none is true."""
    count = tf.size(flags)
    return tf.reduce_min(tf.concat([tf.where(flags, tf.range(count), count), [count]], 0))


def first_rows(x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Shorten the first axis without a copy."""
    return tf.slice(x, [0] * x.shape.rank, [length, *sizes(x)[1:]])


def pad_to(x: tf.Tensor, size: tf.Tensor, axis: int = 0, value: Any = 0) -> tf.Tensor:
    """Lengthen an axis with `value`, or zeros."""
    paddings = [[0, size - tf.shape(x)[i] if i == axis else 0] for i in range(x.shape.rank)]
    padded = tf.pad(x, paddings, constant_values=value)
    padded.set_shape([None if i == axis else n for i, n in enumerate(x.shape)])
    return padded


def resized(x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Shorten the first axis, or lengthen it with zeros."""
    return pad_to(x[:length], length)
