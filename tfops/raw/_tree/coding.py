"""The coding layer of Mou et al. (arXiv:1409.5718): a node's code is made from its children."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import accumulator, on_host, take, widened
from tfops._core.op import Op, one_call
from tfops._core.room import applied, ragged_op
from tfops._core.segments import Segments
from tfops._core.sums import add_bias, over_counts
from tfops.raw._tree.forest import Forest, leaf_counts
from tfops.raw._tree.inner import Inner, inner_nodes, products, rearranged
from tfops.raw._tree.links import check_trees, over_forest


@ragged_op
def tree_coding(
    nodes: tf.RaggedTensor,
    parents: Any,
    filter: Any,
    bias: Any,
    combination: Any,
    *,
    activation: Callable[[tf.Tensor], tf.Tensor] | Literal["tanh"] | None = "tanh",
    validate: bool = True,
    edge_set: Any = None,
) -> tf.RaggedTensor:
    """Mix each node with a code made from its children, as in Mou et al. (arXiv:1409.5718).

    With `l` the share of a node's leaves that lie under a child, and `p` that child's position:

        code = activation(sum of l * x_child @ ((1 - p) * filter[:, 0] + p * filter[:, 1]) + bias)

    A node with children gives `x @ combination[:, 0] + code @ combination[:, 1]`, and a leaf `x`.

    Args:
        nodes, parents, validate, edge_set: As for `ragged_tree_conv`, which defines `p`.
        filter, combination: `[features, 2, features]`.
        bias: `[features]`, or None.
        activation: `"tanh"`, None for none, or a function that keeps the shape `[any, features]`.

    Returns:
        `[rows, (nodes), features]`.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [4.0]]], ragged_rank=1)
    >>> parents, ones = tf.ragged.constant([[-1, 0, 0]]), tf.ones([1, 2, 1])
    >>> tfops.raw.tree_coding(nodes, parents, ones, None, ones, activation=None).to_list()
    [[[4.0], [2.0], [4.0]]]
    """
    links, features = check_trees(nodes, parents, edge_set), nodes.shape[-1]
    function = (
        tf.identity if activation is None else tf.tanh if activation == "tanh" else activation
    )
    if not callable(function):
        raise TypeError(
            f"`activation` must be a function, 'tanh' or None. Received: activation={activation!r}"
        )

    filter, combination = (
        checks.shaped(name, x, nodes.dtype, [features, 2, features], "[features, 2, features]")
        for name, x in (("filter", filter), ("combination", combination))
    )
    if bias is not None:
        bias = checks.shaped("bias", bias, nodes.dtype, [features], "[features]")
    # The activation runs between two graphs, since it may have weights.
    sums, routes = _from_children(nodes, links, filter, validate=bool(validate))
    codes = applied(function, sums if bias is None else add_bias(sums, bias))
    if codes.shape[1:] != sums.shape[1:]:
        raise ValueError(
            f"`activation` must keep the {features} features. Received: shape {codes.shape}"
        )
    return nodes.with_values(_combined(nodes.values, codes, combination, *routes))


class _Routes(NamedTuple):
    """Indices that choose each node's output from a list of candidates.

    The candidates are the inner nodes' results, followed by all the nodes' own features.
    """

    nodes: tf.Tensor  # the slot of each inner node
    number: tf.Tensor  # as in `Inner`
    sources: tf.Tensor  # the candidate that each output reads
    places: tf.Tensor  # the output of each candidate, or the number of outputs if it is unused


@over_forest
def _from_children(
    x: tf.Tensor, _: tf.Tensor, forest: Forest, filter: tf.Tensor
) -> tuple[tf.Tensor, _Routes]:
    inner = inner_nodes(forest, accumulator(x.dtype))
    sums = Op(_sum, _spread)(widened(x), layout=(inner.children, *_sides(forest, inner)))
    return tf.cast(products(_by_side(filter), *sums), x.dtype), _routes(forest, inner)


@one_call(1, 1, 0, 1, 1, 1, 1)
def _combined(
    x: tf.Tensor, codes: tf.Tensor, combination: tf.Tensor, *layout: tf.Tensor
) -> tf.Tensor:
    routes, wide = _Routes(*layout), widened(x)
    own = rearranged(wide, routes.nodes, routes.number)
    mixed = products(_by_side(combination), own, tf.cast(codes, own.dtype))
    return tf.cast(rearranged(tf.concat([mixed, wide], 0), routes.sources, routes.places), x.dtype)


def _by_side(weight: tf.Tensor) -> tf.Tensor:
    return tf.transpose(widened(weight), [1, 0, 2])


@on_host
def _sides(forest: Forest, inner: Inner) -> tuple[tf.Tensor, tf.Tensor]:
    """What each node counts for in its parent's left and right sums."""
    leaves = leaf_counts(forest)
    # The leaves under each node's parent. A root has no parent, and uses its own count.
    whole = tf.maximum(tf.gather(leaves, forest.parent), leaves)
    share = over_counts(tf.cast(leaves[:-1], inner.p.dtype), whole[:-1])
    return share * (1 - inner.p), share * inner.p


@on_host
def _routes(forest: Forest, inner: Inner) -> _Routes:
    """Ask the forest which nodes are leaves, since in an export `inner` lists them too."""
    leaf, count = tf.equal(forest.children[:-1], 0), inner.children.count
    slots, total = tf.range(tf.size(leaf)), tf.size(leaf)
    sources = tf.where(leaf, count + slots, inner.number)
    places = [tf.gather(tf.where(leaf, total, slots), inner.nodes), tf.where(leaf, slots, total)]
    sources = tf.where(forest.broken[:-1], count + total + 1, sources)
    return _Routes(inner.nodes, inner.number, sources, tf.concat(places, 0))


def _sum(x: tf.Tensor, children: Segments, left: tf.Tensor, right: tf.Tensor) -> list[tf.Tensor]:
    return children.sums(x, left, right)


def _spread(
    d_left: tf.Tensor,
    d_right: tf.Tensor,
    x: tf.Tensor,
    children: Segments,
    left: tf.Tensor,
    right: tf.Tensor,
) -> tf.Tensor:
    d_left, d_right = (take(g, children.ids) for g in (d_left, d_right))
    return left[:, None] * d_left + right[:, None] * d_right
