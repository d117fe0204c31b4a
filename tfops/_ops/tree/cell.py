"""What a loop up a forest asks of a recurrent cell."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

State = Sequence[tf.Tensor]  # each with a row for each node of a level; the first is the output


class Children(NamedTuple):
    """The nodes of the level below."""

    state: State
    parent: tf.Tensor  # each one's parent, as an index among this level's inner nodes
    rank: tf.Tensor  # its place among its siblings


class Cell(Protocol):
    def zeros(self, nodes: Any) -> State:
        """The state of that many nodes that add nothing to a parent."""

    def of_leaves(self, leaves: tf.Tensor) -> State:
        """The state of nodes with no children."""

    def __call__(self, inner: tf.Tensor, leaves: tf.Tensor, children: Children) -> State:
        """The state of a level, from the features of its inner nodes and of its leaves."""


MakeCell = Callable[..., Cell]  # from the weights


def pulled_back(function: Callable[..., Any], inputs: Any, upstream: Any) -> Any:
    """The gradients of the `inputs` of `function`, from those of its outputs."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(*inputs)
    return tape.gradient(outputs, inputs, upstream, unconnected_gradients="zero")
