"""Kernels: the functions of tensors that XLA may compile.

XLA compiles once for each shape that it meets, for up to a second, and never frees the result. So a
kernel sees either the shapes of weights, or a number of items that is one of a few fixed sizes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfops._core import blocks, mode
from tfops._core.blocks import Gather, Items, Source
from tfops._core.indexing import first_rows, with_shape
from tfops._core.tracing import name_of, spec_of, traced

__all__ = [
    "KERNELS",
    "Gather",
    "Items",
    "Kernel",
    "Source",
    "few_sizes",
    "forward_mode",
    "inside_xla",
    "kernel",
    "may_be_converted",
    "on_cpu",
    "on_gpu",
    "straight",
]

KERNELS: list[str] = []  # the name of each, as it appears in a graph
# The batch sizes that `Kernel.on_vectors` compiles for as they are.
USUAL_BATCHES = sorted(factor * 2**power for factor in (2, 3) for power in range(2, 10))


class Kernel:
    """A function whose positional arguments are tensors, and whose keywords are constants.

    Args:
        body: The function.
        pays_on_cpu: Whether `set_xla("auto")` compiles it on a CPU too. `benchmarks/xla.py` tells.
        plain: A way to write the same function that is faster when it isn't compiled.
    """

    def __init__(self, body: Any, pays_on_cpu: bool = False, plain: Any = None) -> None:
        self._plain, self._pays_on_cpu = plain or body, pays_on_cpu
        self._plain_graph = traced(self._plain)
        self._compiled_graph = traced(body, jit_compile=True)
        self._compiled_with_gathers = traced(blocks.gathering(body), jit_compile=True)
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
        summed: bool = False,
        block: int | None = None,
        pays_on_gpu: bool = False,
        **options: Any,
    ) -> list[tf.Tensor]:
        """Run `body(*items, *shared)`, which must treat each item alone, on any number of them.

        Args:
            items: Tensors with an entry for each item. The core may add items of zeros.
            shared: Tensors that every item uses, such as a filter.
            joined: The number of results with an entry for each item.
            summed: Whether a last result is a sum over the items, shaped like `shared[0]`.
            block: How many items a plain run on a CPU takes at a time, so that they stay in cache.
            pays_on_gpu: Whether XLA has enough to fuse for `set_xla("auto")` to compile it there.
        """
        now = mode.current()
        axes = [getattr(item, "axis", 0) for item in items] + [None] * len(shared)

        def plain(*parts: tf.Tensor) -> Any:
            return self._plain(*parts, *shared, **options)

        def compiled(*parts: tf.Tensor) -> Any:
            return self._compiled((*parts, *shared), axes, options)

        if now.compiles(self._pays_on_cpu, pays_on_gpu):
            if now.on_gpu:
                return self._in_one_call(items, shared, joined, options)
            least = blocks.CPU_BLOCKS if now.on_cpu else 1
            function, size = compiled, blocks.fixed_size(blocks.count_of(items), least)
        elif block and now.on_cpu:
            function, size = plain, blocks.even_size(blocks.count_of(items), block)
        else:
            return blocks.at_once(plain, items)
        return blocks.in_blocks(function, items, size, joined, shared[0] if summed else None)

    def _in_one_call(self, items: Items, shared: Any, joined: int, options: Any) -> list[tf.Tensor]:
        """Call the kernel with the gathers inside, so XLA fuses them and stores no windows."""
        count = blocks.count_of(items)
        tensors, axes = zip(*blocks.with_room(items, blocks.rounded_up(count)), strict=True)
        options = {**options, "gathered": tuple(isinstance(item, Gather) for item in items)}
        axes += (None,) * len(shared)
        results = self._compiled((*tensors, *shared), axes, options, self._compiled_with_gathers)
        return [first_rows(x, count) if i < joined else x for i, x in enumerate(results)]

    def on_vectors(self, x: tf.Tensor, **options: Any) -> tf.Tensor:
        """Run `body` on the vectors of the last axis, and give the result the shape of `x`.

        Blocks cost a copy, which is all that such a kernel does. So images in a graph, whose shapes
        are few, are compiled whole, and "auto" leaves the rest plain.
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

    def _compiled(
        self, tensors: Any, axes: Sequence[int | None], options: dict[str, Any], graph: Any = None
    ) -> Any:
        """The compiled kernel. With the items' `axes` unknown, one trace serves all sizes."""
        specs = (
            tf.TensorSpec([None if i == axis else n for i, n in enumerate(x.shape)], x.dtype)
            for x, axis in zip(tensors, axes, strict=True)
        )
        with mode.fixed(mode.current()._replace(xla=False, target=mode.Target.XLA)):
            return (graph or self._compiled_graph)(specs, tensors, options)


def kernel(**settings: Any) -> Callable[[Callable[..., Any]], Kernel]:
    return functools.partial(Kernel, **settings)


def on_cpu() -> bool:
    """Whether an op may take a form that suits no GPU, converter or caller's XLA."""
    return mode.current().on_cpu


def on_gpu() -> bool:
    """Whether an op must be a fixed number of launches, with no wait for a result."""
    return mode.current().on_gpu


def straight() -> bool:
    """Whether an op must have no loop or branch over features."""
    return mode.current().straight


def inside_xla() -> bool:
    """Whether the caller compiles the whole graph, so that no value may decide a shape."""
    return mode.current().inside_xla


def may_be_converted() -> bool:
    """Whether an op must keep to what LiteRT and ONNX can express."""
    return mode.current().portable


def forward_mode() -> bool:
    """Whether a `ForwardAccumulator` follows the op, whose forward pass alone is then used."""
    return mode.current().forward


def few_sizes(count: tf.Tensor) -> tf.Tensor:
    """`count`, rounded up on a GPU, whose convolutions tune themselves for each new shape."""
    return blocks.rounded_up(count) if on_gpu() else count
