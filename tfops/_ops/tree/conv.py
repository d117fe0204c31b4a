"""The tree convolution of Mou et al., over a linked forest.

"Convolutional Neural Networks over Tree Structures for Programming Language Processing", 2016,
arXiv:1409.5718.

A window's coefficients are linear in a member's position `p`. So for each level below it, a node
needs only two sums over its descendants: of `x`, and of `p * x`. They are kept and multiplied for
inner nodes alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.kernel import Source, on_cpu
from tfops._core.op import Op
from tfops._core.precision import accumulator, widened
from tfops._core.segments import Segments
from tfops._core.sums import outer_total
from tfops._core.tracing import shared
from tfops._ops.tree.forest import Forest
from tfops._ops.tree.inner import Inner, inner_nodes, products
from tfops._ops.tree.links import over_forest
from tfops._ops.tree.moves import take

COEFFICIENTS = ("paddle", "paper")
MAX_DEPTH = 64
MULTIPLY_FIRST = 8  # from this many times more features than outputs
_PRODUCT = Op(tf.matmul, lambda g, x, w: [tf.matmul(g, w, transpose_b=True), outer_total(x, g)])


def check_options(max_depth: Any, coefficients: Any) -> int:
    checks.choice("coefficients", coefficients, COEFFICIENTS)
    return checks.integer("max_depth", max_depth, 2, MAX_DEPTH)


@over_forest
def convolve(
    x: tf.Tensor, _: tf.Tensor, forest: Forest, filter: tf.Tensor, *, depth: int, coefficients: str
) -> tf.Tensor:
    out_shape = filter.shape[2:]
    filter = tf.reshape(filter, [filter.shape[0], 3, out_shape.num_elements()])
    scale = depth
    # The paper's coefficients swap left and right, and reach a weight of 1 one level sooner.
    if coefficients == "paper":
        filter, scale = tf.stack([filter[:, side] for side in (1, 0, 2)], 1), depth - 1
    way = _multiply_first if x.shape[1] >= MULTIPLY_FIRST * filter.shape[2] else _sum_first
    result = way(x, filter, inner_nodes(forest, accumulator(x.dtype)), depth - 1, scale)
    return tf.reshape(tf.cast(result, x.dtype), [tf.shape(x)[0], *out_shape])


def _sum_first(x: tf.Tensor, filter: tf.Tensor, inner: Inner, levels: int, scale: int) -> tf.Tensor:
    """Only the top filter multiplies every node. The other two multiply the inner nodes alone."""
    near, far, top = tf.unstack(widened(filter), axis=1)
    if levels == 1:  # where it is cheaper to weight the filters than the sums
        sums = Op(_sum_children, _to_children)(widened(x), layout=(inner,))
        near, far = _unweighted([near, far, top], 1 / scale)
        own = widened(_PRODUCT(x, filter[:, 2]))
    else:
        *sums, below = _below(widened(x), inner, levels, scale)
        own = _PRODUCT(widened(x) + _TO_NODES(below, layout=(inner,)), top)
    return own + _TO_NODES(products(tf.stack([near, far]), *sums), layout=(inner,))


def _multiply_first(
    x: tf.Tensor, filter: tf.Tensor, inner: Inner, levels: int, scale: int
) -> tf.Tensor:
    """With few outputs, the products of all three filters are narrower to sum than `x` is."""
    terms = _PRODUCT(widened(x), tf.reshape(widened(filter), [x.shape[1], -1]))
    totals = _below(terms, inner, levels, scale)
    below = tf.add_n([tf.split(total, 3, 1)[i] for i, total in enumerate(totals)])
    return tf.split(terms, 3, 1)[2] + _TO_NODES(below, layout=(inner,))


def _below(x: tf.Tensor, inner: Inner, levels: int, scale: int) -> list[tf.Tensor]:
    """The totals of `_weighted` over the levels below each inner node."""
    if levels == 1:
        return _weighted(Op(_sum_children, _to_children)(x, layout=(inner,)), 1 / scale)
    return Op(_sum_levels, _spread_levels)(x, layout=(inner,), levels=levels, scale=scale)


def _weighted(sums: list[tf.Tensor], side: Any) -> list[tf.Tensor]:
    """From a level's sums of `x` and of `p * x`: what it gives each of the three filters.

    `side` is the share of the two side filters, which grows with the level.
    """
    plain, scaled = sums
    near = side * scaled
    return [near, side * (plain - near), (1 - side) * plain]


def _unweighted(parts: list[tf.Tensor], side: Any) -> list[tf.Tensor]:
    """The transpose of `_weighted`."""
    near, far, top = parts
    far = side * far
    return [far + (1 - side) * top, side * (near - far)]


def _sum_children(x: tf.Tensor, inner: Inner) -> list[tf.Tensor]:
    return inner.children.sums(x, None, inner.p)


def _to_children(d_plain: tf.Tensor, d_scaled: tf.Tensor, _: tf.Tensor, inner: Inner) -> tf.Tensor:
    d_plain, d_scaled = (Source.of(g).take(inner.children.ids) for g in (d_plain, d_scaled))
    return d_plain + inner.p[:, None] * d_scaled


def _sum_levels(x: tf.Tensor, inner: Inner, *, levels: int, scale: int) -> list[tf.Tensor]:
    first = _sum_children(x, inner)

    def deeper(level: tf.Tensor, sums: Any, totals: Any) -> Any:
        sums = [_one_level_up(y, inner.inner_children) for y in sums]
        return level + 1, sums, _added(totals, _weighted(sums, level / scale))

    totals = _weighted(first, 1 / scale)
    return _repeat(deeper, tf.constant(2, x.dtype), first, totals, times=levels - 1)[2]


@shared
def _one_level_up(x: tf.Tensor, children: Segments) -> tf.Tensor:
    return children.sums(x, None)[0]


def _spread_levels(*arguments: Any, levels: int, scale: int) -> tf.Tensor:
    """From the deepest level up, each one's gradient joins that of the node's parent."""
    *gradients, x, inner = arguments

    def higher(level: tf.Tensor, d_sums: Any) -> Any:
        received = [Source.of(g).take(inner.inner_children.ids) for g in d_sums]
        return level - 1, _added(received, _unweighted(gradients, level / scale))

    deepest = _unweighted(gradients, levels / scale)
    _, d_sums = _repeat(higher, tf.constant(levels - 1, x.dtype), deepest, times=levels - 1)
    return _to_children(d_sums[0], d_sums[1], x, inner)


def _added(xs: list[tf.Tensor], ys: list[tf.Tensor]) -> list[tf.Tensor]:
    return [x + y for x, y in zip(xs, ys, strict=True)]


def _repeat(step: Callable[..., Any], *state: Any, times: int) -> Any:
    """On a CPU it is a loop, so that tracing takes as long for any depth.

    A GPU would wait at each turn, and converters fail on the branches inside.
    """
    if not on_cpu():
        return functools.reduce(lambda last, _: step(*last), range(times), state)

    def any_length(x: tf.Tensor) -> tf.TensorShape:
        return tf.TensorShape([None, x.shape[1]]) if x.shape.rank else x.shape

    shapes = tf.nest.map_structure(any_length, state)
    return tf.while_loop(lambda *_: True, step, state, shapes, maximum_iterations=times)


def _to_nodes(below: tf.Tensor, inner: Inner) -> tf.Tensor:
    """Leaves get zeros, and a tree that failed validation gets NaN."""
    return take(below, inner.number)


def _to_inner(g: tf.Tensor, _: tf.Tensor, inner: Inner) -> tf.Tensor:
    return tf.gather(g, inner.nodes)


_TO_NODES = Op(_to_nodes, _to_inner)
