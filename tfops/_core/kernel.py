"""Kernels: the functions of tensors that XLA may compile.

XLA compiles once for each shape that it meets, for up to a second, and never frees the result. So a
compiled kernel sees either the shapes of weights, or a number of items that is a power of two.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import (
    accumulator,
    ceil_div,
    first_rows,
    on_host,
    pad_to,
    sizes,
    take,
    widened,
    with_filler,
    with_shape,
)
from tfops._core.op import name_of, spec_of, traced

KERNELS: list[str] = []  # the name of each, as it appears in a graph
LEAST_ITEMS = 512
# The batch sizes that `Kernel.on_vectors` compiles for as they are.
USUAL_BATCHES = sorted(factor * 2**power for factor in (2, 3) for power in range(2, 10))


class Gather(NamedTuple):
    """A postponed `take(values, indices)`, which a kernel can fuse. The items lie along `axis`."""

    values: tf.Tensor
    indices: tf.Tensor
    axis: int = 0
    in_range: bool = False  # whether no index reads the zeros, so that `values` needs no copy

    def now(self) -> tf.Tensor:
        return (tf.gather if self.in_range else take)(self.values, self.indices)


Items = Sequence[tf.Tensor | Gather]


class Kernel:
    """A function whose positional arguments are tensors, and whose keywords are constants.

    Args:
        body: The function.
        pays_on_cpu: Whether `set_xla("auto")` compiles it on a CPU too.
        plain: A way to write the same function that is faster when it isn't compiled.
    """

    def __init__(self, body: Any, pays_on_cpu: bool = False, plain: Any = None) -> None:
        self._plain, self._pays_on_cpu = plain or body, pays_on_cpu
        self._plain_graph = traced(self._plain)
        self._compiled_graph = traced(_gathering(body), jit_compile=True)
        KERNELS.append(name_of(body))

    def __call__(self, *tensors: tf.Tensor, pays_on_cpu: bool, **options: Any) -> Any:
        """Run on tensors whose shapes don't vary from batch to batch, such as weights."""
        now = mode.current()
        if now.compiles(pays_on_cpu, pays_on_gpu=True):
            return self._compiled(tensors, [None] * len(tensors), options)
        if tf.executing_eagerly() or now.inside_xla or now.forward:
            return self._plain(*tensors, **options)
        # One trace serves all the weights of a model.
        return self._plain_graph((spec_of(x, x.shape.rank) for x in tensors), tensors, options)

    def map(
        self,
        items: Items,
        *shared: tf.Tensor,
        joined: int = 1,
        block: int | None = None,
        pays_on_gpu: bool = False,
        **options: Any,
    ) -> list[tf.Tensor]:
        """Run `body(*items, *shared)`, which must treat each item alone, on any number of them.

        Args:
            items: Tensors with an entry for each item. The core may add items of zeros.
            shared: Tensors that every item uses, such as a filter.
            joined: The number of results with an entry for each item. Any result after those is a
                sum over the items, shaped like `shared[0]`.
            block: How many items a plain run on a CPU takes at a time, so that they stay in cache.
                With it, the body must give either joined results or one sum.
            pays_on_gpu: Whether XLA has enough to fuse for `set_xla("auto")` to compile it there.
        """
        now = mode.current()

        def plain(*parts: tf.Tensor) -> list[tf.Tensor]:
            return tf.nest.flatten(self._plain(*parts, *shared, **options))

        if now.compiles(self._pays_on_cpu, pays_on_gpu):
            count = _count_of(items)
            tensors, axes = zip(*_with_room(items, rounded_up(count)), strict=True)
            options["gathered"] = tuple(isinstance(item, Gather) for item in items)
            found = self._compiled((*tensors, *shared), axes + (None,) * len(shared), options)
            results = enumerate(tf.nest.flatten(found))
            return [first_rows(x, count) if i < joined else x for i, x in results]
        if block and now.cpu_only:
            return _in_blocks(plain, items, block, joined, None if joined else shared[0])
        return plain(*(x.now() if isinstance(x, Gather) else x for x in items))

    def on_vectors(self, x: tf.Tensor, **options: Any) -> tf.Tensor:
        """Run `body` on the vectors of the last axis, and give the result the shape of `x`.

        Adding items costs a copy, which is all that such a kernel does. So images in a graph, whose
        shapes are few, are compiled whole, and "auto" leaves the rest plain.
        """
        now = mode.current()

        def restored(result: tf.Tensor) -> tf.Tensor:
            return with_shape(tf.reshape(result, tf.shape(x)), x.shape)

        vectors = tf.reshape(x, [-1, x.shape[-1]])

        def any_shape() -> tf.Tensor:
            if now.compiles():
                return restored(*self.map([vectors], **options))
            return restored(self._plain(vectors, **options))

        def this_shape() -> tf.Tensor:
            return restored(self._compiled([vectors], [0], options))

        fixed = not tf.executing_eagerly() and x.shape[1:].is_fully_defined()
        if not (fixed and now.compiles(self._pays_on_cpu)):
            return any_shape()
        if x.shape[0] is not None:
            return this_shape()
        if x.shape.rank == 2:  # a matrix of steps, whose number changes with every batch
            return any_shape()
        return tf.cond(
            tf.reduce_any(tf.equal(tf.shape(x)[0], USUAL_BATCHES)), this_shape, any_shape
        )

    def _compiled(self, tensors: Any, axes: Sequence[int | None], options: dict[str, Any]) -> Any:
        """The compiled kernel. With the items' `axes` unknown, one trace serves all sizes."""
        specs = (
            tf.TensorSpec([None if i == axis else n for i, n in enumerate(x.shape)], x.dtype)
            for x, axis in zip(tensors, axes, strict=True)
        )
        with mode.fixed(mode.Mode(False, mode.current().gpu, inside_xla=True)):
            return self._compiled_graph(specs, tensors, options)


def kernel(**settings: Any) -> Callable[[Callable[..., Any]], Kernel]:
    return functools.partial(Kernel, **settings)


@on_host
def rounded_up(count: tf.Tensor) -> tf.Tensor:
    """`count` rounded up to a power of two, and to at least `LEAST_ITEMS`."""
    powers = LEAST_ITEMS * 2 ** np.arange(22, dtype="int32")
    return tf.maximum(tf.reduce_min(tf.where(count <= powers, powers, powers[-1])), count)


def few_sizes(count: tf.Tensor) -> tf.Tensor:
    """`count`, rounded up on a GPU, whose convolutions tune themselves for each new shape."""
    return rounded_up(count) if mode.current().host_launches_ops else count


def _count_of(items: Items) -> tf.Tensor:
    first = items[0]
    return tf.shape(first.indices)[first.axis] if isinstance(first, Gather) else tf.shape(first)[0]


def _with_room(items: Items, size: tf.Tensor) -> Iterator[tuple[tf.Tensor, int]]:
    """Pad each tensor with zeros to `size` items, and yield it with the axis of the items.

    A `Gather` gives two: its values, whose number is rounded up too, and its indices.
    """
    for item in items:
        if isinstance(item, Gather):
            total = tf.shape(item.values)[0]
            yield pad_to(item.values, rounded_up(total + 1)), 0
            yield on_host(pad_to)(item.indices, size, item.axis, total), item.axis
        else:
            yield pad_to(item, size), 0


def _gathering(body: Callable[..., Any]) -> Callable[..., Any]:
    """`body` as a function of the tensors of `_with_room`, and then its other arguments."""

    @functools.wraps(body)
    def run(*tensors: tf.Tensor, gathered: tuple[bool, ...] = (), **options: Any) -> Any:
        rest = iter(tensors)
        items = [tf.gather(next(rest), next(rest)) if two else next(rest) for two in gathered]
        return body(*items, *rest, **options)

    return run


def _in_blocks(
    function: Callable[..., Any], items: Items, most: int, joined: int, sum_like: tf.Tensor | None
) -> list[tf.Tensor]:
    """Call `function` on equal blocks of at most `most` items, with zeros after the last.

    Its `joined` results are laid end to end. With `sum_like`, its one result is summed.
    """
    count = _count_of(items)
    # A multiple of 16, because oneDNN takes a millisecond to set up each new batched product.
    size = 16 * tf.maximum(ceil_div(count, 16 * tf.maximum(ceil_div(count, most), 1)), 1)
    blocks = tf.maximum(ceil_div(count, size), 1)
    cutters = [_cutter(item, size, blocks) for item in items]
    dtype = (items[0].values if isinstance(items[0], Gather) else items[0]).dtype
    shapes: list[tf.TensorShape] = []

    def step(i: tf.Tensor, arrays: Any, sums: Any) -> Any:
        results = function(*(cut(i) for cut in cutters))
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
    values, before = with_filler(item.values), (slice(None),) * item.axis
    indices = pad_to(item.indices, blocks * size, item.axis, tf.shape(item.values)[0])
    return lambda i: tf.gather(values, indices[(*before, slice(i * size, (i + 1) * size))])
