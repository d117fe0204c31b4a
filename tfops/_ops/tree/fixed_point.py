"""Running a recurrent cell up a forest inside a function that XLA compiles whole.

XLA needs every round of a loop to have one shape, so each round computes all the nodes. After `k`
rounds the nodes of height below `k` are right. The gradient settles likewise, from the roots down,
and needs only the last state. So memory is linear in the nodes, and time is that times the depth.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfops._core.indexing import sizes
from tfops._core.op import Op, Saving
from tfops._ops.tree.cell import Children, MakeCell, State, pulled_back
from tfops._ops.tree.forest import Forest
from tfops._ops.tree.jumping import depths_and_branches
from tfops._ops.tree.moves import nan_where


class _Links(NamedTuple):
    parent: tf.Tensor
    rank: tf.Tensor
    rounds: tf.Tensor


def in_fixed_shapes(make: MakeCell, x: tf.Tensor, forest: Forest, *weights: tf.Tensor) -> tf.Tensor:
    """XLA drops the checks, so a tree that validation rejected gives NaN."""
    rounds = tf.reduce_max(depths_and_branches(forest)[0]) + 1
    links = _Links(forest.parent[:-1], forest.rank[:-1], rounds)
    op = Op(functools.partial(_forward, make), functools.partial(_backward, make))
    return op(x, *weights, layout=(links,)) + nan_where(forest.broken[:-1], x.dtype)[:, None]


def _forward(make: MakeCell, x: tf.Tensor, *rest: Any) -> Saving:
    *weights, links = rest
    first = make(*weights).zeros(sizes(x)[0])
    state = _repeated(lambda state: _round(make, links, state, x, *weights), first, links.rounds)
    return Saving(state[0], [state])


def _backward(make: MakeCell, upstream: tf.Tensor, *rest: Any) -> Any:
    *inputs, links, state = rest

    def from_parents(gradients: State) -> State:
        found = pulled_back(lambda *state: _round(make, links, state, *inputs), state, gradients)
        return [found[0] + upstream, *found[1:]]

    first = [upstream, *map(tf.zeros_like, state[1:])]
    gradients = _repeated(from_parents, first, links.rounds - 1)
    return pulled_back(functools.partial(_round, make, links, state), inputs, gradients)


def _round(make: MakeCell, links: _Links, state: State, x: tf.Tensor, *weights: Any) -> State:
    """Each root stands as a child of node 0, with a state of zeros, which adds nothing."""
    below = links.parent < tf.size(links.parent)
    state = [tf.where(below[:, None], part, tf.zeros_like(part)) for part in state]
    children = Children(state, tf.where(below, links.parent, 0), tf.where(below, links.rank, 0))
    return make(*weights)(x, x[:0], children)


def _repeated(function: Callable[[State], State], first: State, rounds: tf.Tensor) -> State:
    def body(done: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        found = zip(function(state), first, strict=True)
        return done + 1, [tf.reshape(new, sizes(old)) for new, old in found]

    return tf.while_loop(lambda done, _: done < rounds, body, (0, first))[1]
