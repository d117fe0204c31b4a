"""The Tree-LSTM of Tai et al. (arXiv:1503.00075)."""

import functools
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, scatter_sum, sizes, widened
from tfops._core.room import ragged_op
from tfops._core.rows import any_in_row, checked_splits, require_none, slots_of
from tfops.raw._tree.forest import Forest
from tfops.raw._tree.links import check_trees, over_forest
from tfops.raw._tree.upward import Children, State, upward


@ragged_op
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
    return_state: bool = False,
) -> Any:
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
        return_state: Whether to give `[h, c]`.

    Returns:
        `[rows, (nodes), units]`, or two of those.

    >>> nodes = tf.ragged.constant([[[0.0], [1.0], [1.0]]], ragged_rank=1)
    >>> parents, ones = tf.ragged.constant([[-1, 0, 0]]), tf.ones([1, 4])
    >>> tfops.raw.tree_lstm(nodes, parents, ones, ones).numpy().round(2).ravel()
    array([0.54, 0.37, 0.37], dtype=float32)
    """
    links, features = check_trees(nodes, parents, edge_set), nodes.shape[-1]
    branching = None if branching is None else checks.integer("branching", branching, 1)
    dtype, n = nodes.dtype, branching or 1
    kernel = checks.shaped("kernel", kernel, dtype, [features, None], "[features, 4 * units]")
    if kernel.shape[1] % 4:
        raise ValueError(f"`kernel` must have 4 * units columns. Received: shape {kernel.shape}")
    units = kernel.shape[1] // 4
    shape, meaning = [n * units, (n + 3) * units], f"[n * units, (n + 3) * units] for n={n}"
    recurrent_kernel = checks.shaped("recurrent_kernel", recurrent_kernel, dtype, shape, meaning)
    bias = tf.zeros([4 * units], dtype) if bias is None else bias
    weights = (
        kernel,
        recurrent_kernel,
        checks.shaped("bias", bias, dtype, [4 * units], "[4 * units]"),
    )
    options = {"branching": branching, "outputs": 2 if return_state else 1}
    found = lstm(nodes, links, *weights, validate=bool(validate), **options)
    return list(map(nodes.with_values, found)) if return_state else nodes.with_values(found[0])


@over_forest
def lstm(
    x: tf.Tensor,
    splits: tf.Tensor,
    forest: Forest,
    *weights: tf.Tensor,
    branching: int | None,
    outputs: int,
) -> list[tf.Tensor]:
    """`[h]` or `[h, c]`. The `weights` are the kernel, the recurrent kernel and the bias."""
    if branching is not None:
        forest = _within(branching, tf.shape(x)[0], splits, forest)
    make = functools.partial(_Cell, branching, outputs)
    found = tf.cast(upward(make, widened(x), forest, *map(widened, weights)), x.dtype)
    return [found] if outputs == 1 else tf.split(found, outputs, 1)


@on_host
def _within(branching: int, total: tf.Tensor, splits: tf.Tensor, forest: Forest) -> Forest:
    """Reject a tree in which a node has too many children."""
    slots = slots_of(checked_splits("nodes", total, splits), total + 1)
    children = tf.pad(forest.children[:-1], [[0, 1]])
    crowded = children > branching
    rank = require_none(
        forest.rank,
        crowded,
        f"A node must have at most `branching={branching}` children; `branching=None` takes any "
        "number. Received: tree {} has {} children under the node at index {}",
        *(slots.row, children, slots.step),
    )
    broken = forest.broken | any_in_row(tf.cast(crowded, tf.int32), slots)
    return forest._replace(rank=tf.minimum(rank, branching - 1), broken=broken)


class _Cell:
    """The LSTM cell. Each gate has its own product, since on a CPU slicing one costs more."""

    def __init__(self, branching: int | None, outputs: int, *weights: tf.Tensor) -> None:
        kernel, recurrent, bias = weights
        self._branching, self.outputs, self._units = branching, outputs, kernel.shape[1] // 4
        widths = [self._units * n for n in (1, branching or 1, 1, 1)]
        # The biases are subtracted: oneDNN would fuse a sum into a product that it sets up again
        # for each number of rows.
        parts = tf.split(kernel, 4, 1), tf.split(recurrent, widths, 1), tf.split(-bias, 4)
        gates = list(zip(*parts, strict=True))
        self._forget = gates.pop(1)
        self._leaf_gates = [(w, b) for w, _, b in gates]
        self._inner_gates = [(tf.concat([w, u], 0), b) for w, u, b in gates]

    def zeros(self, nodes: Any) -> State:
        return [tf.zeros([nodes, self._units], self._forget[0].dtype)] * 2

    def of_leaves(self, leaves: tf.Tensor) -> State:
        return _state(leaves, self._leaf_gates)

    def __call__(self, inner: tf.Tensor, leaves: tf.Tensor, children: Children) -> State:
        (h, c), parent, count = children.state, children.parent, tf.shape(inner)[0]
        kernel, recurrent, minus_bias = self._forget
        if self._branching is None:
            below, from_below = children.sums(h, count), h @ recurrent
        else:
            place, places = self._places(children, count)
            below = tf.reshape(scatter_sum(h, place, places), [count, recurrent.shape[0]])
            from_below = self._picked(below @ recurrent, place)
        forget = tf.sigmoid(self._picked(inner @ kernel - minus_bias, parent) + from_below)
        kept = children.sums(forget * c, count)
        state = _state(tf.concat([inner, below], 1), self._inner_gates, kept)
        return [tf.concat(parts, 0) for parts in zip(state, self.of_leaves(leaves), strict=True)]

    @on_host
    def _places(self, children: Children, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each child stands, when every parent has room for `branching` of them."""
        return children.parent * self._branching + children.rank, count * self._branching

    def _picked(self, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """Gather rows. The reshape makes the gradient dense, which avoids a warning."""
        rows = sizes(x)[0] * (x.shape[1] // self._units)
        return tf.gather(tf.reshape(x, [rows, self._units]), indices)


def _state(x: tf.Tensor, gates: Any, kept: tf.Tensor | None = None) -> State:
    i, new, o = (x @ kernel - minus_bias for kernel, minus_bias in gates)
    c = tf.sigmoid(i) * tf.tanh(new)
    c = c if kept is None else c + kept
    return [tf.sigmoid(o) * tf.tanh(c), c]
