"""Running a recurrent cell up a forest, in the form of loop that suits where the graph will run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import (
    ascending,
    ceil_div,
    on_host,
    pad_to,
    scatter_sum,
    take,
    with_filler,
    with_shape,
)
from tfops._core.op import Op, Saving
from tfops._core.room import where_real
from tfops._core.rows import lengths_of, splits_by
from tfops._core.segments import convertible_sums
from tfops.raw._tree.forest import Forest, depths_and_branches
from tfops.raw._tree.inner import nan_where, rearranged

State = Sequence[tf.Tensor]  # each with a row for each node of a level
PAGE = 256  # how many outputs `_in_pages` stores at a time


class Children(NamedTuple):
    """The nodes of the level below."""

    state: State
    parent: tf.Tensor  # each one's parent, as an index among this level's inner nodes
    rank: tf.Tensor  # its place among its siblings
    in_pieces: bool = False  # whether to sum a large family in pieces, as ONNX needs

    def sums(self, x: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
        """For each of that many `parents`, the sum of `x` over its children."""
        if not self.in_pieces:
            return scatter_sum(x, self.parent, parents)
        return convertible_sums(x, self.parent, parents, tf.reduce_max(self.rank) + 1)


class Cell(Protocol):
    outputs: int  # how many parts of the state, from the first, make the output

    def zeros(self, nodes: Any) -> State:
        """The state of that many nodes that add nothing to a parent."""

    def of_leaves(self, leaves: tf.Tensor) -> State:
        """The state of nodes with no children."""

    def __call__(self, inner: tf.Tensor, leaves: tf.Tensor, children: Children) -> State:
        """The state of a level, from the features of its inner nodes and of its leaves."""


MakeCell = Callable[..., Cell]  # from the weights


def _output(cell: Cell, state: State) -> tf.Tensor:
    return state[0] if cell.outputs == 1 else tf.concat(state[: cell.outputs], 1)


def pulled_back(function: Callable[..., Any], inputs: Any, upstream: Any) -> Any:
    """The gradients of the `inputs` of `function`, from those of its outputs."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(*inputs)
    return tape.gradient(outputs, inputs, upstream, unconnected_gradients="zero")


def upward(make: MakeCell, x: tf.Tensor, forest: Forest, *weights: tf.Tensor) -> tf.Tensor:
    """The cell's outputs at each node, side by side. Under XLA a rejected tree gives NaN."""
    return design()(make, x, forest, *weights)


def design() -> Callable[..., tf.Tensor]:
    now = mode.current()
    if now.inside_xla:
        return in_fixed_shapes
    if tf.executing_eagerly():
        return _by_levels(lambda make, x, *w, levels: _eagerly(make(*w), x, levels))
    if now.convertible:
        return _by_levels(_convertibly)
    return _by_levels(lambda make, x, *w, levels: _in_stacks(make(*w), x, levels))


# The loops go up the forest one level at a time.
#
# A level is all the nodes of one depth, across the batch. Its children are exactly the level below,
# so a round of the loop needs only the round before it. A loop over heights would take as many
# rounds, but it would have to update a table of every node. TensorFlow's scatter copies such a
# table each time on a CPU, and the ops that update it in place don't convert to LiteRT or ONNX.


class Levels(NamedTuple):
    """The nodes, sorted with the deepest level first, and in each level the inner nodes first."""

    nodes: tf.Tensor  # the slot of each sorted node
    places: tf.Tensor  # where each slot went
    splits: tf.Tensor  # the bounds of each level's inner nodes, and then of its leaves
    parent: tf.Tensor  # each sorted node's parent, as an index into the level above
    rank: tf.Tensor  # its place among its siblings

    @property
    def depth(self) -> tf.Tensor:
        """The number of levels."""
        return tf.size(self.splits) // 2


@on_host
def sort_into_levels(forest: Forest) -> Levels:
    total = tf.size(forest.parent) - 1
    depth = _depths(forest)
    levels = tf.reduce_max(depth) + 1
    level = levels - 1 - depth[:-1]
    group = 2 * level + tf.cast(tf.equal(forest.children[:-1], 0), tf.int32)
    nodes = ascending(group)
    places = scatter_sum(tf.range(total), nodes, total)
    splits = splits_by(group, nodes, 2 * levels)
    in_level = tf.pad(places - tf.gather(splits, 2 * level), [[0, 1]])
    parent = tf.gather(in_level, tf.gather(forest.parent, nodes))
    return Levels(nodes, places, splits, parent, tf.gather(forest.rank, nodes))


def _depths(forest: Forest) -> tf.Tensor:
    """A cycle that went unvalidated is taken apart into single nodes."""
    depth, branch = depths_and_branches(forest)
    above = tf.gather(forest.parent, tf.gather(forest.parent, branch))
    return tf.where(tf.equal(above, tf.size(forest.parent) - 1), depth, 0)


def _by_levels(loop: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Sort the nodes into levels for `loop`, and put its outputs back in their places."""

    def run(make: MakeCell, x: tf.Tensor, forest: Forest, *weights: tf.Tensor) -> tf.Tensor:
        levels = sort_into_levels(forest)
        outputs = loop(make, rearranged(x, levels.nodes, levels.places), *weights, levels=levels)
        return rearranged(outputs, _unless_broken(levels.places, forest), levels.nodes)

    return run


def _convertibly(make: MakeCell, x: tf.Tensor, *weights: tf.Tensor, levels: Levels) -> tf.Tensor:
    op = Op(functools.partial(_paged, make), functools.partial(_paged_gradient, make))
    return op(x, *weights, layout=(levels,))


@on_host
def _unless_broken(places: tf.Tensor, forest: Forest) -> tf.Tensor:
    return tf.where(forest.broken[:-1], tf.size(places) + 1, places)


@on_host
def _children(levels: Levels, level: Any, state: State) -> Children:
    begin, end = levels.splits[tf.maximum(2 * level - 2, 0)], levels.splits[2 * level]
    return Children(state, levels.parent[begin:end], levels.rank[begin:end])


def _loop(condition: Any, body: Any, *first: Any) -> Any:
    """A loop whose matrices may change their numbers of rows."""

    def any_rows(x: Any) -> tf.TensorShape | None:
        if not tf.is_tensor(x):  # a TensorArray
            return None
        return tf.TensorShape([None, x.shape[1]] if x.shape.rank else [])

    invariants = tf.nest.map_structure(any_rows, first)
    return tf.while_loop(condition, body, first, invariants, parallel_iterations=1)


def _eagerly(cell: Cell, x: tf.Tensor, levels: Levels) -> tf.Tensor:
    parts = tf.split(x, levels.splits[1:] - levels.splits[:-1])
    state, outputs = cell.zeros(0), []
    for level, (inner, leaves) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        state = cell(inner, leaves, _children(levels, level, state))
        outputs.append(_output(cell, state))
    return tf.concat(outputs, 0)


def _in_stacks(cell: Cell, x: tf.Tensor, levels: Levels, move: Any = rearranged) -> tf.Tensor:
    """The fastest loop, and one whose autodiff is linear too.

    Each round pops its features off a stack and pushes its outputs on another, and the gradient of
    either is the other. The gradient of a slice, or of `TensorArray.read`, is as long as the whole.
    """
    ops, empty = tf.raw_ops, cell.zeros(0)
    width = cell.outputs * empty[0].shape[1]
    takes = {"element_shape": [-1, x.shape[1]], "element_dtype": x.dtype}
    gives = {"element_shape": [-1, width], "element_dtype": x.dtype}

    def pop(stack: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        stack, part = ops.TensorListPopBack(input_handle=stack, **takes)
        return stack, with_shape(part, [None, x.shape[1]])

    def one_level(level: tf.Tensor, inputs: tf.Tensor, outputs: tf.Tensor, state: State) -> Any:
        inputs, inner = pop(inputs)
        inputs, leaves = pop(inputs)
        state = cell(inner, leaves, _children(levels, level, state))
        outputs = ops.TensorListPushBack(input_handle=outputs, tensor=_output(cell, state))
        return level + 1, inputs, outputs, state

    sources, places, lengths = _last_part_first(levels.splits)
    inputs = ops.TensorListSplit(
        tensor=move(x, sources, places), element_shape=takes["element_shape"], lengths=lengths
    )
    outputs, depth = ops.EmptyTensorList(max_num_elements=-1, **gives), levels.depth
    first = (tf.constant(0), inputs, outputs, empty)
    outputs = _loop(lambda level, *_: level < depth, one_level, *first)[2]
    joined = ops.TensorListConcatV2(
        input_handle=outputs, leading_dims=tf.zeros([0], tf.int64), **gives
    )
    return with_shape(joined.tensor, [None, width])


@on_host
def _last_part_first(splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """How to lay out the parts between `splits` in reverse, and then their lengths."""
    lengths, total = splits[1:] - splits[:-1], splits[-1]
    part = tf.searchsorted(splits[1:], tf.range(total), side="right")
    places = tf.range(total) + tf.gather(total - splits[1:] - splits[:-1], part)
    return tf.math.invert_permutation(places), places, tf.cast(lengths[::-1], tf.int64)


def _in_pages(cell: Cell, x: tf.Tensor, levels: Levels) -> tf.Tensor:
    """A loop for LiteRT and ONNX, whose lists must have items of one shape.

    The outputs that aren't stored yet are `ready[used:]`. The inner loop computes levels until
    they fill a page, and the outer one stores it.
    """
    deepest = cell.of_leaves(x[: levels.splits[2]])  # ONNX can't take a sum over no children
    width, total, depth = cell.outputs * deepest[0].shape[1], tf.shape(x)[0], levels.depth

    def too_few(level: tf.Tensor, ready: tf.Tensor, used: tf.Tensor, _: State) -> tf.Tensor:
        return (level < depth) & (tf.shape(ready)[0] - used < PAGE)

    def one_level(level: tf.Tensor, ready: tf.Tensor, used: tf.Tensor, state: State) -> Any:
        begin, middle, end = (levels.splits[2 * level + i] for i in range(3))
        children = _children(levels, level, state)._replace(in_pieces=True)
        state = cell(x[begin:middle], x[middle:end], children)
        ready = tf.concat([ready[used:], _output(cell, state)], 0)
        return level + 1, ready, tf.zeros_like(used), state

    def one_page(number: tf.Tensor, pages: tf.TensorArray, *progress: Any) -> Any:
        level, ready, used, state = _loop(too_few, one_level, *progress)
        page = tf.reshape(pad_to(ready[used : used + PAGE], PAGE), [PAGE, width])
        return number + 1, pages.write(number, page), level, ready, used + PAGE, state

    count, zero = tf.maximum(ceil_div(total, PAGE), 1), tf.constant(0)
    pages = tf.TensorArray(x.dtype, count, element_shape=[PAGE, width])
    first = (zero, pages, tf.constant(1), _output(cell, deepest), zero, deepest)
    pages = _loop(lambda number, *_: number < count, one_page, *first)[1]
    return tf.reshape(pages.stack(), [-1, width])[:total]


def _paged(make: MakeCell, x: tf.Tensor, *rest: Any) -> tf.Tensor:
    *weights, levels = rest
    return _in_pages(make(*weights), x, levels)


def _paged_gradient(make: MakeCell, upstream: tf.Tensor, *rest: Any) -> Any:
    """Autodiff of the pages would take quadratic time, so this goes through the stacks."""
    *inputs, levels = rest

    def move(x: tf.Tensor, sources: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.gather(x, sources)  # a SavedModel can't keep one custom gradient inside another

    return pulled_back(lambda x, *w: _in_stacks(make(*w), x, levels, move), inputs, upstream)


# Inside a function that XLA compiles whole, every round of a loop must have one shape. So the
# states lie in a table with a row for each node, which XLA updates in place, and each round works
# on the smallest of a few windows that holds its level and the one below.

WINDOWS = (32, 8, 3, 1)  # each as a fraction of all the nodes: 1/32, 1/8...


class _Depths(NamedTuple):
    """The nodes by depth. In a window, the slot after the last node stands for no node."""

    nodes: tf.Tensor  # the slots, sorted by depth
    splits: tf.Tensor  # the bounds of each depth among those
    parent: tf.Tensor  # for each slot, its parent's place in the level above
    rank: tf.Tensor
    count: tf.Tensor  # the number of levels


def in_fixed_shapes(make: MakeCell, x: tf.Tensor, forest: Forest, *weights: tf.Tensor) -> tf.Tensor:
    """XLA drops the checks, so a tree that validation rejected gives NaN."""
    depth, total = _depths(forest)[:-1], tf.shape(x)[0]
    splits = splits_by(depth, nodes := ascending(depth), total + 2)
    places = scatter_sum(tf.range(total), nodes, total) - tf.gather(splits, depth)
    parent, count = with_filler(take(places, forest.parent[:-1])), tf.reduce_max(with_filler(depth))
    depths = _Depths(with_filler(nodes), splits, parent, with_filler(forest.rank[:-1]), count + 1)
    op = Op(functools.partial(_forward, make), functools.partial(_backward, make))
    return op(x, *weights, layout=(depths,)) + nan_where(forest.broken[:-1], x.dtype)[:, None]


def _forward(make: MakeCell, x: tf.Tensor, *rest: Any) -> Saving:
    *weights, depths = rest
    features = with_filler(x)

    def up(table: State, nodes: tf.Tensor, below: tf.Tensor) -> State:
        found = _level(
            make, depths, below, tf.gather(features, nodes), weights, _read(table, below)
        )
        return _added(table, nodes, found)

    cell = make(*weights)
    table = _each_level(up, cell.zeros(tf.shape(features)[0]), depths, upwards=True)
    return Saving(_output(cell, table)[:-1], [table])


def _backward(make: MakeCell, upstream: tf.Tensor, x: tf.Tensor, *rest: Any) -> Any:
    *weights, depths, table = rest
    features = with_filler(x)

    def down(sums: Any, nodes: tf.Tensor, below: tf.Tensor) -> Any:
        d_table, d_x, d_weights = sums
        inputs = [tf.gather(features, nodes), weights, _read(table, below)]
        level = functools.partial(_level, make, depths, below)
        own, more, children = pulled_back(level, inputs, _read(d_table, nodes))
        d_weights = [a + b for a, b in zip(d_weights, more, strict=True)]
        return [_added(d_table, below, children), _added(d_x, nodes, [own]), d_weights]

    outputs = upstream.shape[1] // table[0].shape[1]
    d_table = [*tf.split(with_filler(upstream), outputs, 1), *map(tf.zeros_like, table[outputs:])]
    first = [d_table, [tf.zeros_like(features)], list(map(tf.zeros_like, weights))]
    _, [d_x], d_weights = _each_level(down, first, depths, upwards=False)
    return [d_x[:-1], *d_weights]


def _level(
    make: MakeCell, depths: _Depths, below: tf.Tensor, x: tf.Tensor, weights: Any, state: State
) -> State:
    """No node stands as a child of the first, with a state of zeros, which adds nothing."""
    children = Children(state, tf.gather(depths.parent, below), tf.gather(depths.rank, below))
    return make(*weights)(x, x[:0], children)


def _read(table: State, nodes: tf.Tensor) -> State:
    return [tf.gather(part, nodes) for part in table]


def _added(table: State, nodes: tf.Tensor, values: State) -> State:
    """The table's last row, which is for no node, stays zeros."""
    real = nodes < tf.shape(table[0])[0] - 1
    return [
        tf.tensor_scatter_nd_add(part, nodes[:, None], where_real(real, tf.convert_to_tensor(new)))
        for part, new in zip(table, values, strict=True)
    ]


def _each_level(step: Callable[..., Any], first: Any, depths: _Depths, upwards: bool) -> Any:
    """Apply `step(state, a level's nodes, their children)` to each level in turn."""
    total = tf.size(depths.nodes) - 1
    windows = [tf.range(total // share + 1) for share in WINDOWS]  # XLA can't, inside a branch

    def members(depth: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
        places = tf.gather(depths.splits, depth) + window
        nodes = tf.gather(depths.nodes, tf.minimum(places, total))
        return tf.where(places < tf.gather(depths.splits, depth + 1), nodes, total)

    def one_level(done: tf.Tensor, state: Any) -> Any:
        depth = depths.count - 1 - done if upwards else done
        most = tf.reduce_max(lengths_of(tf.gather(depths.splits, depth + tf.range(3))))
        too_small = tf.add_n([tf.cast(tf.size(x) < most, tf.int32) for x in windows])
        branches = [
            lambda x=x: step(state, members(depth, x), members(depth + 1, x)) for x in windows
        ]
        found = tf.switch_case(too_small, branches)
        return done + 1, tf.nest.map_structure(lambda y, x: with_shape(y, x.shape), found, state)

    return tf.while_loop(lambda done, _: done < depths.count, one_level, (0, first))[1]
