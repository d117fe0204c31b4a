"""Gathers, sums, branches and precision, each as it suits where the graph will run."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core import mode

P = ParamSpec("P")
R = TypeVar("R")
TENSOR_FLOAT_32 = 2.0**-10  # the relative spacing of its numbers


def on_host(function: Callable[P, R]) -> Callable[P, R]:
    """Keep index work on the CPU.

    A GPU holds int32 tensors on the host, yet has device kernels for some ops on them, so left to
    itself it copies them to and fro at every few steps. Give the function sizes, and no features:
    `tf.shape(x)` on the host copies all of `x` there.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        now = mode.current()
        if now.cpu_only or now.inside_xla:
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


def with_filler(x: tf.Tensor, filler: Any = None) -> tf.Tensor:
    """`x` with one more step, of the number `filler` or of zeros."""
    shape = [1, *sizes(x)[1:]]
    step = tf.zeros(shape, x.dtype) if filler is None else tf.fill(shape, _as(filler, x.dtype))
    return with_shape(tf.concat([x, step], 0), [None, *x.shape[1:]])


def _as(value: Any, dtype: tf.DType) -> tf.Tensor:
    return value if tf.is_tensor(value) else tf.constant(value, dtype)


def take(x: tf.Tensor, indices: tf.Tensor, filler: Any = None) -> tf.Tensor:
    """Gather steps of `x`. The index after the last reads `filler`, or zeros."""
    return tf.gather(with_filler(x, filler), indices)


def scatter_sum(x: tf.Tensor, ids: tf.Tensor, count: Any) -> tf.Tensor:
    """`unsorted_segment_sum` for use in a `cond`, where tf2onnx must be told the ranks."""
    if mode.current().convertible:
        x, ids = tf.reshape(x, sizes(x)), tf.reshape(ids, [-1])
    return tf.math.unsorted_segment_sum(x, without_filler(ids, count), count)


def sum_or_drop(x: tf.Tensor, ids: tf.Tensor, count: Any) -> tf.Tensor:
    """`scatter_sum`, in which the items with the id `count` belong to no segment.

    tf2onnx pads every segment to the longest, so there those items go to many short segments. Its
    other way to sum, `ScatterND`, loses terms when ONNX Runtime 1.32 uses several threads.
    """
    if not mode.current().convertible:
        return scatter_sum(x, ids, count + 1)[:-1]
    return first_rows(scatter_sum(x, *_spread(ids, count, 8 if x.dtype.is_floating else 1)), count)


@on_host
def _spread(ids: tf.Tensor, count: Any, each: int) -> tuple[tf.Tensor, tf.Tensor]:
    size = tf.size(ids)
    spare = count + ceil_div(tf.range(size), each)
    return tf.where(ids < count, ids, spare), count + ceil_div(size, each) + 1


def running_totals(x: tf.Tensor, ids: tf.Tensor, size: Any) -> tf.Tensor:
    """For each of `size` places, the sum of the integers `x` whose `ids` are at most that place.

    The `ids` must ascend. Unlike `searchsorted` and `repeat`, this converts to LiteRT and ONNX.
    """
    if mode.current().convertible:
        # To keep the segments short, the first and last of equal ids stand for them all.
        edges = tf.not_equal(*(tf.concat(parts, 0) for parts in ([[-1], ids], [ids, [-1]])))
        first, last, totals = edges[:-1], edges[1:], tf.cumsum(x)
        x = tf.where(last, totals, 0) - tf.where(first, totals - x, 0)
        ids = tf.where(first | last, ids, size)
    return tf.cumsum(sum_or_drop(x, ids, size))


def without_filler(ids: tf.Tensor, count: Any) -> tf.Tensor:
    """Segment ids, in which filler has one past the last. Segment ops skip the -1 that it gets."""
    return tf.where(ids < count, ids, -1) if mode.current().room else ids


def of_row(per_row: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Give each slot the entry of its `row`. Filler gets zeros."""
    return take(per_row, row) if mode.current().room else tf.gather(per_row, row)


def shortcut(safe: tf.Tensor, quick: Callable[[], R], careful: Callable[[], R]) -> R:
    """`quick()` if it is `safe` and a branch may be taken. `careful()` must always be right."""
    now = mode.current()
    return (
        tf.cond(safe, quick, careful) if now.allows_branches and not now.inside_xla else careful()
    )


def corrected(x: tf.Tensor, right: tf.Tensor, error: Callable[[], tf.Tensor]) -> tf.Tensor:
    """`x - error()`, for an error that takes no gradient, and is zero if `x` is `right`."""
    if mode.current().convertible:  # OpenVINO 2026.5 may leave a branch's zeros unset
        return shortcut(right, lambda: x, lambda: x - tf.stop_gradient(error()))
    # `vectorized_map` fails on a branch that has been differentiated.
    return x - tf.stop_gradient(shortcut(right, lambda: tf.zeros_like(x), error))


def is_finite(x: tf.Tensor) -> tf.Tensor:
    """Whether all of `x` is finite. A sum that overflows gives False too."""
    return tf.abs(tf.reduce_sum(tf.stop_gradient(x))) <= x.dtype.max


def repeated(step: Callable[..., Any], *state: Any, times: int) -> Any:
    """Apply `step` to a `state` of scalars and matrices.

    On a CPU it is a loop, so that tracing takes as long for any `times`. A GPU would wait at each
    turn, and converters fail on the branches inside.
    """
    if not mode.current().cpu_only:
        return functools.reduce(lambda last, _: step(*last), range(times), state)

    def any_length(x: tf.Tensor) -> tf.TensorShape:
        return tf.TensorShape([None, x.shape[1]]) if x.shape.rank else x.shape

    shapes = tf.nest.map_structure(any_length, state)
    return tf.while_loop(lambda *_: True, step, state, shapes, maximum_iterations=times)


def places_or_all(wanted: tf.Tensor) -> tf.Tensor:
    """The places where `wanted` is true, or all places in a graph that XLA may compile whole."""
    if mode.current().fixed_shapes:
        return tf.range(tf.size(wanted))
    # Not `tf.where(wanted)`, which gives wrong values if a caller compiles this graph once saved.
    kept = tf.cast(wanted, tf.int32)
    count = tf.reduce_sum(kept)
    places = tf.where(wanted, tf.cumsum(kept, exclusive=True), count)
    return sum_or_drop(tf.range(tf.size(kept)), places, count)


def ascending(ids: tf.Tensor) -> tf.Tensor:
    """The order that sorts `ids`. It is stable, so equal ids keep theirs."""
    return tf.math.top_k(-ids, tf.size(ids)).indices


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


# Working on half precision in float32, and how precise a product is.


def accumulator(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed: half precision overflows and stalls."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, accumulator(x.dtype))


def may_round_products(dtype: tf.DType) -> bool:
    """Whether a GPU may round the inputs of products and convolutions to TensorFloat-32."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    return dtype == tf.float32 and mode.current().gpu and enabled
