"""The Tree-LSTM."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.tree.links import check_trees
from tfops._ops.tree.lstm import lstm


@no_autograph
def tree_lstm(
    nodes: tf.RaggedTensor,
    parents: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    *,
    branching: int | None = None,
    validate: bool = True,
    edge_set: Any = None,
) -> tf.RaggedTensor:
    """Run an LSTM from the leaves up, as in Tai et al. (arXiv:1503.00075), and give each `h`.

    The weights hold the gates i, f, c and o side by side. With `W`, `U` and `b` for their parts:

        i, new, o = x @ W + below @ U + b
        f_child = x @ W_f + h_child @ U_f + b_f
        c = sigmoid(i) * tanh(new) + sum over children of sigmoid(f_child) * c_child
        h = sigmoid(o) * tanh(c)

    `below` is the sum of the children's `h`. With `branching` it is their `h` side by side, with
    zeros for absent children, and the k-th child has `below @ U_fk` in place of `h_child @ U_f`.

    Args:
        nodes, parents, validate, edge_set: As for `ragged_tree_conv`.
        kernel: `[features, 4 * units]`.
        recurrent_kernel: `[units, 4 * units]`. With `branching=n` it is
            `[n * units, (n + 3) * units]`, for the gates i, f1 to fn, c and o.
        bias: `[4 * units]`, or None.
        branching: None for the child-sum form, or the most children of a node in the N-ary form.
            More is an error, whatever `validate` says.

    Returns:
        `[rows, (nodes), units]`.

    >>> nodes = tf.ragged.constant([[[0.0], [1.0], [1.0]]], ragged_rank=1)
    >>> parents, ones = tf.ragged.constant([[-1, 0, 0]]), tf.ones([1, 4])
    >>> tfops.raw.tree_lstm(nodes, parents, ones, ones).numpy().round(2).ravel()
    array([0.54, 0.37, 0.37], dtype=float32)
    """
    links, features = check_trees(nodes, parents, edge_set), nodes.shape[-1]
    branching = None if branching is None else checks.integer("branching", branching, 1)
    kernel = checks.weights("kernel", kernel, nodes.dtype)
    shape = kernel.shape
    if shape.rank != 2 or shape[0] != features or not shape[1] or shape[1] % 4:
        raise ValueError(
            f"`kernel` must have shape [{features}, 4 * units], for {features} features. "
            f"Received: shape {shape}"
        )
    units, n = shape[1] // 4, branching or 1

    def weight(name: str, value: Any, *shape: int) -> tf.Tensor:
        value = checks.weights(name, value, nodes.dtype)
        if value.shape != shape:
            raise ValueError(
                f"`{name}` must have shape {list(shape)}, for {units} units and "
                f"branching={branching}. Received: shape {value.shape}"
            )
        return value

    weights = (
        kernel,
        weight("recurrent_kernel", recurrent_kernel, n * units, (n + 3) * units),
        tf.zeros([4 * units], nodes.dtype) if bias is None else weight("bias", bias, 4 * units),
    )
    return nodes.with_values(
        lstm(nodes, links, *weights, branching=branching, validate=bool(validate))
    )
