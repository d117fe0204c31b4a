"""Running a recurrent cell up a forest, in the form of loop that suits where the graph will run."""

import functools
from typing import Any

import tensorflow as tf

from tfops._core.indexing import ceil_div, gather, on_host, pad_to, with_shape
from tfops._core.kernel import inside_xla, may_be_converted
from tfops._core.op import Op
from tfops._ops.tree.cell import Cell, Children, MakeCell, State, pulled_back
from tfops._ops.tree.fixed_point import in_fixed_shapes
from tfops._ops.tree.forest import Forest
from tfops._ops.tree.levels import Levels, sort_into_levels
from tfops._ops.tree.moves import rearranged

PAGE = 256  # how many outputs `_in_pages` stores at a time


def upward(make: MakeCell, x: tf.Tensor, forest: Forest, *weights: tf.Tensor) -> tf.Tensor:
    """The cell's output at each node. Where checks can't raise, a rejected tree gives NaN."""
    if inside_xla():
        return in_fixed_shapes(make, x, forest, *weights)
    levels = sort_into_levels(forest)
    x = rearranged(x, levels.nodes, levels.places)
    if tf.executing_eagerly():
        outputs = _eagerly(make(*weights), x, levels)
    elif may_be_converted():
        op = Op(functools.partial(_paged, make), functools.partial(_paged_gradient, make))
        outputs = op(x, *weights, layout=(levels,))
    else:
        outputs = _in_stacks(make(*weights), x, levels)
    return rearranged(outputs, _unless_broken(levels.places, forest), levels.nodes)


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
        outputs.append(state[0])
    return tf.concat(outputs, 0)


def _in_stacks(cell: Cell, x: tf.Tensor, levels: Levels, move: Any = rearranged) -> tf.Tensor:
    """The fastest loop, and one whose autodiff is linear too.

    Each round pops its features off a stack and pushes its outputs on another, and the gradient of
    either is the other. The gradient of a slice, or of `TensorArray.read`, is as long as the whole.
    """
    ops, empty = tf.raw_ops, cell.zeros(0)
    takes = {"element_shape": [-1, x.shape[1]], "element_dtype": x.dtype}
    gives = {"element_shape": [-1, empty[0].shape[1]], "element_dtype": x.dtype}

    def pop(stack: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        stack, part = ops.TensorListPopBack(input_handle=stack, **takes)
        return stack, with_shape(part, [None, x.shape[1]])

    def one_level(level: tf.Tensor, inputs: tf.Tensor, outputs: tf.Tensor, state: State) -> Any:
        inputs, inner = pop(inputs)
        inputs, leaves = pop(inputs)
        state = cell(inner, leaves, _children(levels, level, state))
        outputs = ops.TensorListPushBack(input_handle=outputs, tensor=state[0])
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
    return with_shape(joined.tensor, [None, empty[0].shape[1]])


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
    width, total, depth = deepest[0].shape[1], tf.shape(x)[0], levels.depth

    def too_few(level: tf.Tensor, ready: tf.Tensor, used: tf.Tensor, _: State) -> tf.Tensor:
        return (level < depth) & (tf.shape(ready)[0] - used < PAGE)

    def one_level(level: tf.Tensor, ready: tf.Tensor, used: tf.Tensor, state: State) -> Any:
        begin, middle, end = (levels.splits[2 * level + i] for i in range(3))
        state = cell(x[begin:middle], x[middle:end], _children(levels, level, state))
        return level + 1, tf.concat([ready[used:], state[0]], 0), tf.zeros_like(used), state

    def one_page(number: tf.Tensor, pages: tf.TensorArray, *progress: Any) -> Any:
        level, ready, used, state = _loop(too_few, one_level, *progress)
        page = tf.reshape(pad_to(ready[used : used + PAGE], PAGE), [PAGE, width])
        return number + 1, pages.write(number, page), level, ready, used + PAGE, state

    count, zero = tf.maximum(ceil_div(total, PAGE), 1), tf.constant(0)
    pages = tf.TensorArray(x.dtype, count, element_shape=[PAGE, width])
    first = (zero, pages, tf.constant(1), deepest[0], zero, deepest)
    pages = _loop(lambda number, *_: number < count, one_page, *first)[1]
    return tf.reshape(pages.stack(), [-1, width])[:total]


def _paged(make: MakeCell, x: tf.Tensor, *rest: Any) -> tf.Tensor:
    *weights, levels = rest
    return _in_pages(make(*weights), x, levels)


def _paged_gradient(make: MakeCell, upstream: tf.Tensor, *rest: Any) -> Any:
    """Autodiff of the pages would take quadratic time, so this goes through the stacks."""
    *inputs, levels = rest

    def move(x: tf.Tensor, sources: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return gather(x, sources)  # a SavedModel can't keep one custom gradient inside another

    return pulled_back(lambda x, *w: _in_stacks(make(*w), x, levels, move), inputs, upstream)
