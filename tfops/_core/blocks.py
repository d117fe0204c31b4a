"""Running a function on a few fixed numbers of items: in blocks, or with zeros added."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfops._core.indexing import ceil_div, first_rows, gather, on_host, pad_to, sizes, with_shape
from tfops._core.precision import accumulator, widened

# On a CPU, a compiled kernel sees only these numbers of items.
SIZES = (512, 4096, 32768)
# With at least this many blocks, a CPU spends at most a fifth of its work on added zeros.
CPU_BLOCKS = 4


class Source(NamedTuple):
    """Values to gather from, in which the index `total` reads zeros."""

    values: tf.Tensor
    extended: tf.Tensor

    @classmethod
    def of(cls, values: tf.Tensor) -> "Source":
        extended = tf.concat([values, tf.zeros([1, *sizes(values)[1:]], values.dtype)], 0)
        extended.set_shape([None, *values.shape[1:]])
        return cls(values, extended)

    @property
    def total(self) -> tf.Tensor:
        return tf.shape(self.values)[0]

    def take(self, indices: tf.Tensor) -> tf.Tensor:
        return gather(self.extended, indices)


class Gather(NamedTuple):
    """A postponed `source.take(indices)`, done a block at a time. The items lie along `axis`."""

    source: Source
    indices: tf.Tensor
    axis: int = 0


Items = Sequence[tf.Tensor | Gather]


def count_of(items: Items) -> tf.Tensor:
    first = items[0]
    if isinstance(first, Gather):
        return tf.shape(first.indices)[first.axis]
    return tf.shape(first)[0]


@on_host
def fixed_size(count: tf.Tensor, blocks: int) -> tf.Tensor:
    """The largest size in `SIZES` at which `count` items fill at least `blocks` blocks."""
    return tf.reduce_max(tf.where(tf.constant(SIZES) <= count // blocks, SIZES, SIZES[0]))


@on_host
def rounded_up(count: tf.Tensor) -> tf.Tensor:
    """`count` rounded up to a power of two, and to at least the smallest of `SIZES`."""
    powers = SIZES[0] * 2 ** np.arange(22, dtype="int32")
    return tf.maximum(tf.reduce_min(tf.where(count <= powers, powers, powers[-1])), count)


@on_host
def even_size(count: tf.Tensor, most: int) -> tf.Tensor:
    """The size of the fewest equal blocks of at most `most` items.

    It is a multiple of 16, because oneDNN takes a millisecond to set up each new batched product.
    """
    return 16 * tf.maximum(ceil_div(count, 16 * tf.maximum(ceil_div(count, most), 1)), 1)


def at_once(function: Callable[..., Any], items: Items) -> list[tf.Tensor]:
    tensors = [x.source.take(x.indices) if isinstance(x, Gather) else x for x in items]
    return tf.nest.flatten(function(*tensors))


def with_room(items: Items, size: tf.Tensor) -> Iterator[tuple[tf.Tensor, int]]:
    """Pad each tensor with zeros to `size` items, and yield it with the axis of the items.

    A `Gather` gives two: its values, whose number is rounded up too, and its indices.
    """
    for item in items:
        if isinstance(item, Gather):
            values, total = item.source.values, item.source.total
            yield pad_to(values, rounded_up(total + 1)), 0
            yield on_host(pad_to)(item.indices, size, item.axis, total), item.axis
        else:
            yield pad_to(item, size), 0


def gathering(body: Callable[..., Any]) -> Callable[..., list[tf.Tensor]]:
    """`body` as a function of the tensors of `with_room`, and then its other arguments."""

    @functools.wraps(body)
    def run(*tensors: tf.Tensor, gathered: tuple[bool, ...], **options: Any) -> list[tf.Tensor]:
        rest = iter(tensors)
        items = [tf.gather(next(rest), next(rest)) if two else next(rest) for two in gathered]
        return tf.nest.flatten(body(*items, *rest, **options))

    return run


def in_blocks(
    function: Callable[..., Any],
    items: Items,
    size: tf.Tensor,
    joined: int,
    sum_like: tf.Tensor | None,
) -> list[tf.Tensor]:
    """Call `function` on `size` items at a time, with zeros after the last.

    Its first `joined` results have the dtype of the first of `items`, and are laid end to end. With
    `sum_like`, one more result has that shape and dtype, and is summed.
    """
    count = count_of(items)
    blocks = tf.maximum(ceil_div(count, size), 1)
    cutters = [_cutter(item, size, blocks) for item in items]
    dtype = (items[0].source.values if isinstance(items[0], Gather) else items[0]).dtype
    shapes: list[tf.TensorShape] = []

    def step(i: tf.Tensor, arrays: Any, sums: Any) -> Any:
        results = tf.nest.flatten(function(*(cut(i) for cut in cutters)))
        shapes[:] = [result.shape for result in results]
        real = tf.minimum(count - i * size, size)
        arrays = [a.write(i, first_rows(x, real)) for a, x in zip(arrays, results, strict=False)]
        sums = [with_shape(total + widened(results[-1]), total.shape) for total in sums]
        return i + 1, arrays, sums

    arrays = [tf.TensorArray(dtype, blocks, infer_shape=False) for _ in range(joined)]
    sums = [] if sum_like is None else [tf.zeros(sizes(sum_like), accumulator(sum_like.dtype))]
    # With two at a time, one block's gathers overlap another's products.
    _, arrays, sums = tf.while_loop(
        lambda i, *_: i < blocks, step, (0, arrays, sums), parallel_iterations=2
    )
    results = [
        tf.reshape(array.concat(), [count, *shape[1:]])
        for array, shape in zip(arrays, shapes, strict=False)
    ]
    return results + [tf.cast(total, dtype) for total in sums]


def _cutter(item: tf.Tensor | Gather, size: tf.Tensor, blocks: tf.Tensor) -> Callable[..., Any]:
    """A function from a block's number to its part of `item`."""
    if not isinstance(item, Gather):
        return lambda i: pad_to(item[i * size : (i + 1) * size], size)
    source, axis = item.source, item.axis
    indices = on_host(pad_to)(item.indices, blocks * size, axis, source.total)

    @on_host
    def part(i: tf.Tensor) -> tf.Tensor:
        return indices[(slice(None),) * axis + (slice(i * size, (i + 1) * size),)]

    return lambda i: source.take(part(i))
