"""The Tree-LSTM of Tai et al. (arXiv:1503.00075)."""

import functools
from typing import Any

import tensorflow as tf

from tfops._core.indexing import gather, on_host, scatter_sum, sizes
from tfops._core.precision import widened
from tfops._core.row_checks import require_none
from tfops._core.rows import checked_splits, slots_of
from tfops._ops.tree.cell import Children, State
from tfops._ops.tree.forest import Forest
from tfops._ops.tree.links import over_forest
from tfops._ops.tree.upward import upward


@over_forest
def lstm(
    x: tf.Tensor, splits: tf.Tensor, forest: Forest, *weights: tf.Tensor, branching: int | None
) -> tf.Tensor:
    """The `weights` are the kernel, the recurrent kernel and the bias."""
    if branching is not None:
        forest = _within(branching, tf.shape(x)[0], splits, forest)
    make = functools.partial(_Cell, branching)
    return tf.cast(upward(make, widened(x), forest, *map(widened, weights)), x.dtype)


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
    in_tree = tf.gather(
        scatter_sum(tf.cast(crowded, tf.int32), slots.begin, total + 1), slots.begin
    )
    broken = forest.broken | (in_tree > 0)
    return forest._replace(rank=tf.minimum(rank, branching - 1), broken=broken)


class _Cell:
    """The LSTM cell. Each gate has its own product, since on a CPU slicing one costs more."""

    def __init__(
        self, branching: int | None, kernel: tf.Tensor, recurrent: tf.Tensor, bias: tf.Tensor
    ) -> None:
        self._branching, self._units = branching, kernel.shape[1] // 4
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
            below, from_below = scatter_sum(h, parent, count), h @ recurrent
        else:
            place, places = self._places(children, count)
            below = tf.reshape(scatter_sum(h, place, places), [count, recurrent.shape[0]])
            from_below = self._picked(below @ recurrent, place)
        forget = tf.sigmoid(self._picked(inner @ kernel - minus_bias, parent) + from_below)
        kept = scatter_sum(forget * c, parent, count)
        state = _state(tf.concat([inner, below], 1), self._inner_gates, kept)
        return [tf.concat(parts, 0) for parts in zip(state, self.of_leaves(leaves), strict=True)]

    @on_host
    def _places(self, children: Children, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each child stands, when every parent has room for `branching` of them."""
        return children.parent * self._branching + children.rank, count * self._branching

    def _picked(self, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """Gather rows. The reshape makes the gradient dense, which avoids a warning."""
        rows = sizes(x)[0] * (x.shape[1] // self._units)
        return gather(tf.reshape(x, [rows, self._units]), indices)


def _state(x: tf.Tensor, gates: Any, kept: tf.Tensor | None = None) -> State:
    i, new, o = (x @ kernel - minus_bias for kernel, minus_bias in gates)
    c = tf.sigmoid(i) * tf.tanh(new)
    c = c if kept is None else c + kept
    return [tf.sigmoid(o) * tf.tanh(c), c]
