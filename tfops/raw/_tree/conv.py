"""The tree convolution of Mou et al., over a linked forest.

"Convolutional Neural Networks over Tree Structures for Programming Language Processing", 2016,
arXiv:1409.5718.

A window's coefficients are linear in a member's position `p`. So for each level below it, a node
needs only two sums over its descendants: of `x`, and of `p * x`. They are kept and multiplied for
inner nodes alone.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import accumulator, repeated, take, widened
from tfops._core.op import Op, shared
from tfops._core.packing import as_padded, as_rows, packing_for
from tfops._core.room import opened, ragged_op
from tfops._core.segments import Segments
from tfops._core.sums import outer_total
from tfops.raw._tree.forest import Forest
from tfops.raw._tree.inner import Inner, inner_nodes, products, take_or_nan
from tfops.raw._tree.links import check_edge_set, check_trees, node_mask, over_forest

COEFFICIENTS = ("paddle", "paper")
MAX_DEPTH = 64
MULTIPLY_FIRST = 8  # from this many times more features than outputs
_PRODUCT = Op(tf.matmul, lambda g, x, w: [tf.matmul(g, w, transpose_b=True), outer_total(x, g)])


@ragged_op
def ragged_tree_conv(
    nodes: tf.RaggedTensor,
    parents: Any,
    filter: Any,
    *,
    max_depth: int = 2,
    coefficients: str = "paddle",
    validate: bool = True,
    edge_set: Any = None,
) -> tf.RaggedTensor:
    """Convolve a ragged batch of trees or forests, as in Mou et al. (arXiv:1409.5718).

    A node's window is itself, at depth `d = 0`, and its descendants with `d < D = max_depth`. The
    result sums `x @ (left * filter[:, 0] + right * filter[:, 1] + top * filter[:, 2])` over it. A
    member that is child `i` of `n` has `p = i / (n - 1)`, or 0.5 if it is an only child, and:

        "paddle"  top = (D - d) / D            left = (1 - top) * p   right = (1 - top) * (1 - left)
        "paper"   top = (D - 1 - d) / (D - 1)  right = (1 - top) * p  left = (1 - top) * (1 - right)

    Args:
        nodes: `[rows, (nodes), features]`.
        parents: `[rows, (nodes)]`: each node's parent as an index from 0 within its row, or -1 for
            a root. A parent may follow its child. Siblings are in node order.
        filter: `[features, 3, *out]`.
        max_depth: The number of levels in a window, 2 or more.
        coefficients: `"paddle"` or `"paper"`.
        validate: Whether to raise on anything but a forest. Inside a caller's own XLA function,
            where nothing can raise, such a row gives NaN.
        edge_set: With `parents=None`, the trees as `tree_conv` takes them, padded or ragged. A row
            of `n` nodes has `n - 1` edges.

    Returns:
        `[rows, (nodes), *out]`.

    >>> nodes = tf.RaggedTensor.from_row_lengths(tf.ones([4, 1]), [3, 1])
    >>> parents = tf.ragged.constant([[-1, 0, 0], [-1]])
    >>> tfops.raw.ragged_tree_conv(nodes, parents, tf.ones([1, 3])).to_list()
    [[3.25, 1.0, 1.0], [1.0]]
    """
    links = check_trees(nodes, parents, edge_set)
    filter = _check_filter(filter, nodes)
    options = _options(max_depth, coefficients, validate)
    return nodes.with_values(convolve(nodes, links, filter, **options))


@ragged_op
def tree_conv(
    nodes_vector: Any,
    edge_set: Any,
    filter: Any,
    *,
    max_depth: int = 2,
    coefficients: str = "paddle",
    validate: bool = True,
) -> tf.Tensor:
    """Convolve a padded batch of trees, in PaddlePaddle's form. `ragged_tree_conv` has the maths.

    Args:
        nodes_vector: `[batch, nodes, features]`.
        edge_set: `[batch, edges, 2]` of (parent, child), numbered from 1. Rows of `(0, 0)` are
            padding. A tree with `e` edges has the nodes `1 .. e + 1`, any of which may be its root.
            Siblings are ordered as their edges are listed. It may be ragged instead of padded.
        filter: `[features, 3, output_size, num_filters]`.
        max_depth: The number of levels in a window, 2 or more.
        coefficients: `"paddle"` or `"paper"`.
        validate: Whether to raise on anything but a tree. Inside a caller's own XLA function,
            where nothing can raise, such a tree gives NaN.

    Returns:
        `[batch, nodes, output_size, num_filters]`, with zeros after the nodes of each tree.

    >>> nodes, edges = tf.ones([1, 4, 1]), [[[1, 2], [1, 3], [0, 0]]]
    >>> tfops.raw.tree_conv(nodes, edges, tf.ones([1, 3, 1, 1])).numpy().ravel().tolist()
    [3.25, 1.0, 1.0, 0.0]
    """
    nodes = checks.floats("nodes_vector", checks.dense("nodes_vector", nodes_vector))
    if nodes.shape.rank != 3 or nodes.shape[2] is None:
        raise ValueError(
            "`nodes_vector` must have shape [batch, nodes, features], with known features. "
            f"Received: shape {nodes.shape}"
        )
    edge_set = check_edge_set(edge_set)
    filter = _check_filter(filter, nodes)
    if filter.shape.rank != 4:
        raise ValueError(
            "`filter` must have shape [features, 3, output_size, num_filters]. "
            f"Received: shape {filter.shape}"
        )
    options = _options(max_depth, coefficients, validate)
    packing = packing_for(node_mask(nodes, edge_set))
    rows = opened(packing.pack_rows(as_rows(nodes)))
    return as_padded(packing.unpack(convolve(rows, edge_set, filter, **options)), nodes)


def _options(max_depth: Any, coefficients: Any, validate: bool) -> dict[str, Any]:
    depth = check_options(max_depth, coefficients)
    return {"depth": depth, "coefficients": coefficients, "validate": bool(validate)}


def _check_filter(filter: Any, nodes: Any) -> tf.Tensor:
    outputs = [None] * (checks.weights("filter", filter, nodes.dtype).shape.rank - 2)
    shape = [nodes.shape[-1], 3, *outputs]
    return checks.shaped("filter", filter, nodes.dtype, shape, "[features, 3, ...]")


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
    result = design(x.shape[1], filter.shape[2])(
        x, filter, inner_nodes(forest, accumulator(x.dtype)), depth - 1, scale
    )
    return tf.reshape(tf.cast(result, x.dtype), [tf.shape(x)[0], *out_shape])


def design(features: int, outputs: int) -> Callable[..., tf.Tensor]:
    return _multiply_first if features >= MULTIPLY_FIRST * outputs else _sum_first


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
    d_plain, d_scaled = (take(g, inner.children.ids) for g in (d_plain, d_scaled))
    return d_plain + inner.p[:, None] * d_scaled


def _sum_levels(x: tf.Tensor, inner: Inner, *, levels: int, scale: int) -> list[tf.Tensor]:
    first = _sum_children(x, inner)

    def deeper(level: tf.Tensor, sums: Any, totals: Any) -> Any:
        sums = [_one_level_up(y, inner.inner_children) for y in sums]
        return level + 1, sums, _added(totals, _weighted(sums, level / scale))

    totals = _weighted(first, 1 / scale)
    return repeated(deeper, tf.constant(2, x.dtype), first, totals, times=levels - 1)[2]


@shared
def _one_level_up(x: tf.Tensor, children: Segments) -> tf.Tensor:
    return children.sums(x, None)[0]


def _spread_levels(*arguments: Any, levels: int, scale: int) -> tf.Tensor:
    """From the deepest level up, each one's gradient joins that of the node's parent."""
    *gradients, x, inner = arguments

    def higher(level: tf.Tensor, d_sums: Any) -> Any:
        received = [take(g, inner.inner_children.ids) for g in d_sums]
        return level - 1, _added(received, _unweighted(gradients, level / scale))

    deepest = _unweighted(gradients, levels / scale)
    _, d_sums = repeated(higher, tf.constant(levels - 1, x.dtype), deepest, times=levels - 1)
    return _to_children(d_sums[0], d_sums[1], x, inner)


def _added(xs: list[tf.Tensor], ys: list[tf.Tensor]) -> list[tf.Tensor]:
    return [x + y for x, y in zip(xs, ys, strict=True)]


def _to_nodes(below: tf.Tensor, inner: Inner) -> tf.Tensor:
    """Leaves get zeros, and a tree that failed validation gets NaN."""
    return take_or_nan(below, inner.number)


def _to_inner(g: tf.Tensor, _: tf.Tensor, inner: Inner) -> tf.Tensor:
    return tf.gather(g, inner.nodes)


_TO_NODES = Op(_to_nodes, _to_inner)
