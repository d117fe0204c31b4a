"""The coding layer of a tree-based CNN."""

from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.tree.coding import code
from tfops._ops.tree.links import check_trees


@no_autograph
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

    def weight(name: str, value: Any, *shape: int) -> tf.Tensor:
        value = checks.weights(name, value, nodes.dtype)
        if value.shape != shape:
            raise ValueError(
                f"`{name}` must have shape {list(shape)}, for {features} features. "
                f"Received: shape {value.shape}"
            )
        return value

    weights = (
        weight("filter", filter, features, 2, features),
        None if bias is None else weight("bias", bias, features),
        weight("combination", combination, features, 2, features),
    )
    return nodes.with_values(code(nodes, links, *weights, function, bool(validate)))
