"""Tree-based convolution (TBCNN), over padded edges or ragged parents."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.packing import Packing, as_padded, as_rows
from tfops._core.tracing import no_autograph
from tfops._ops.tree.conv import check_options, convolve
from tfops._ops.tree.links import check_edge_set, check_trees, node_mask


@no_autograph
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
    packing = Packing(node_mask(nodes, edge_set))
    rows = packing.pack_rows(as_rows(nodes))
    return as_padded(packing.unpack(convolve(rows, edge_set, filter, **options)), nodes)


@no_autograph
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


def _options(max_depth: Any, coefficients: Any, validate: bool) -> dict[str, Any]:
    depth = check_options(max_depth, coefficients)
    return {"depth": depth, "coefficients": coefficients, "validate": bool(validate)}


def _check_filter(filter: Any, nodes: Any) -> tf.Tensor:
    filter = checks.weights("filter", filter, nodes.dtype)
    if filter.shape[:2] != [nodes.shape[-1], 3] or not filter.shape.num_elements():
        raise ValueError(
            f"`filter` must have shape [features, 3, ...], here [{nodes.shape[-1]}, 3, ...]. "
            f"Received: shape {filter.shape}"
        )
    return filter
