"""Tree-based convolution (TBCNN), over padded edges or ragged parents."""

import math
from typing import Any

import tensorflow as tf

from tfops.raw import _checks, _forest
from tfops.raw._forest import Forest
from tfops.raw._kernel import accumulator, kernel, op, with_gradient
from tfops.raw._ladder import pad_to, trim_to
from tfops.raw._packing import Packing, as_padded, as_rows

COEFFICIENTS = ("paddle", "paper")
MAX_DEPTH = 64


@op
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
            Siblings are ordered as their edges are listed.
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
    nodes = _checks.floats("nodes_vector", _checks.dense("nodes_vector", nodes_vector))
    if nodes.shape.rank != 3 or nodes.shape[2] is None:
        raise ValueError(
            "`nodes_vector` must have shape [batch, nodes, features], with known features. "
            f"Received: shape {nodes.shape}"
        )
    edge_set = _forest.check_edge_set(edge_set)
    filter = _check_filter(filter, nodes)
    if filter.shape.rank != 4:
        raise ValueError(
            "`filter` must have shape [features, 3, output_size, num_filters]. "
            f"Received: shape {filter.shape}"
        )
    max_depth = check_options(max_depth, coefficients)
    packing = Packing(_forest.node_mask(nodes, edge_set))
    rows = packing.pack_rows(as_rows(nodes))
    result = convolve_edges(rows, edge_set, filter, max_depth, coefficients, validate)
    return as_padded(packing.unpack(result.flat_values), nodes)


@op
def ragged_tree_conv(
    nodes: tf.RaggedTensor,
    parents: tf.RaggedTensor,
    filter: Any,
    *,
    max_depth: int = 2,
    coefficients: str = "paddle",
    validate: bool = True,
) -> tf.RaggedTensor:
    """Convolve a ragged batch of trees or forests.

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

    Returns:
        `[rows, (nodes), *out]`.

    >>> nodes = tf.RaggedTensor.from_row_lengths(tf.ones([4, 1]), [3, 1])
    >>> parents = tf.ragged.constant([[-1, 0, 0], [-1]])
    >>> tfops.raw.ragged_tree_conv(nodes, parents, tf.ones([1, 3])).to_list()
    [[3.25, 1.0, 1.0], [1.0]]
    """
    if _checks.ragged_batch("nodes", nodes).shape.rank != 3:
        raise ValueError(
            f"`nodes` must have shape [rows, (nodes), features]. Received: shape {nodes.shape}"
        )
    if _checks.ragged("parents", parents).shape.rank != 2:
        raise ValueError(
            f"`parents` must have shape [rows, (nodes)]. Received: shape {parents.shape}"
        )
    filter = _check_filter(filter, nodes)
    max_depth = check_options(max_depth, coefficients)
    forest = _forest.from_parents(nodes, parents, validate)
    return _convolve(nodes, forest, filter, max_depth, coefficients)


def convolve_edges(
    nodes: tf.RaggedTensor,
    edge_set: tf.Tensor,
    filter: tf.Tensor,
    max_depth: int,
    coefficients: str,
    validate: bool,
) -> tf.RaggedTensor:
    """`tree_conv` on ragged nodes, with the arguments already checked."""
    forest = _forest.from_edges(nodes, edge_set, validate)
    return _convolve(nodes, forest, filter, max_depth, coefficients)


def check_options(max_depth: Any, coefficients: Any) -> int:
    _checks.choice("coefficients", coefficients, COEFFICIENTS)
    return _checks.integer("max_depth", max_depth, 2, MAX_DEPTH)


def _check_filter(filter: Any, nodes: Any) -> tf.Tensor:
    filter = _checks.weights("filter", filter, nodes.dtype)
    if filter.shape[:2] != [nodes.shape[-1], 3] or not filter.shape.num_elements():
        raise ValueError(
            f"`filter` must have shape [features, 3, ...], here [{nodes.shape[-1]}, 3, ...]. "
            f"Received: shape {filter.shape}"
        )
    return filter


def _convolve(
    nodes: tf.RaggedTensor, forest: Forest, filter: tf.Tensor, depth: int, coefficients: str
) -> tf.RaggedTensor:
    options: dict[str, Any] = {"depth": depth, "coefficients": coefficients}
    total = tf.shape(nodes.flat_values)[0]
    result = with_gradient(
        lambda x, filter: (_tree_conv(x, filter, forest, **options), ()),
        lambda g, x, filter: _tree_conv_gradient(g, x, filter, forest, **options),
        pad_to(nodes.flat_values, tf.size(forest.parent)),
        tf.reshape(filter, [filter.shape[0], filter.shape[1:].num_elements()]),
    )
    return nodes.with_flat_values(tf.reshape(trim_to(result, total), [total, *filter.shape[2:]]))


def _levels(forest: Forest, depth: int, coefficients: str, dtype: tf.DType) -> list[Any]:
    """Each node's (left, right, top) as a member of the windows 1, 2, ... levels above it."""
    rank, gaps = tf.cast(forest.rank, dtype), tf.cast(forest.siblings - 1, dtype)
    p = tf.where(gaps > 0, rank / tf.maximum(gaps, 1), tf.constant(0.5, dtype))[:, None]
    levels = []
    for d in range(1, depth):
        side = d / depth if coefficients == "paddle" else d / (depth - 1)
        near, far = side * p, side * (1 - side * p)
        levels.append((near, far, 1 - side) if coefficients == "paddle" else (far, near, 1 - side))
    return levels


def _own_weight(forest: Forest, dtype: tf.DType) -> tf.Tensor:
    """A node's `top` in its own window: 1, or NaN to mark a tree that failed validation."""
    return tf.where(forest.broken, tf.constant(math.nan, dtype), tf.constant(1, dtype))[:, None]


@kernel
def _tree_conv(
    x: tf.Tensor, filter: tf.Tensor, forest: Forest, *, depth: int, coefficients: str
) -> tf.Tensor:
    """Multiply first, then carry the weighted products up one level at a time, deepest first."""
    dtype = accumulator(x.dtype)
    products = tf.split(tf.cast(x @ filter, dtype), 3, axis=1)
    carried = 0.0
    for weights in reversed(_levels(forest, depth, coefficients, dtype)):
        carried = sum((w * z for w, z in zip(weights, products, strict=True)), carried)
        carried = tf.math.unsorted_segment_sum(carried, forest.parent, tf.shape(x)[0])
    return tf.cast(carried + _own_weight(forest, dtype) * products[2], x.dtype)


@kernel
def _tree_conv_gradient(
    g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, forest: Forest, *, depth: int, coefficients: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each node gathers its ancestors' gradients. Above a root is the spare slot, of zeros."""
    above = tf.cast(g, accumulator(g.dtype))
    sums = [0.0, 0.0, _own_weight(forest, above.dtype) * above]
    for weights in _levels(forest, depth, coefficients, above.dtype):
        above = tf.gather(above, forest.parent)
        sums = [total + w * above for total, w in zip(sums, weights, strict=True)]
    received = tf.cast(tf.concat(sums, 1), g.dtype)
    return tf.matmul(received, filter, transpose_b=True), tf.matmul(x, received, transpose_a=True)
