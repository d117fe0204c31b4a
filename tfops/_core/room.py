"""Ragged batches with room to spare, whose shapes don't depend on their lengths.

XLA compiles once for each shape. So in `tfops.jit`, and for a masked batch under XLA, the flat
values run on past the last row. What lies there is *filler*:

    row splits    0 2 5
    flat values   a b c d e . . .

The number of rows stays exact, so whatever follows a pool is ordinary TensorFlow. In nested rows,
the filler of an outer level is empty inner rows.

An op *opens* its inputs, which sets the filler to zeros, and *closes* its results, which sets it to
copies of the first step. Code between two ops then meets no value that the real steps lack, such as
a 0 to take the logarithm of. No gradient passes through filler, in either direction.

Each of those changes has a name scope, from which `_jit/filler.py` learns where filler can be.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import aligned, resized, with_shape
from tfops._core.op import no_autograph

P = ParamSpec("P")
R = TypeVar("R")
# Gives a bound of the rows' lengths that XLA knows while it compiles. With the argument True it
# gives the longest length itself, or None if that isn't known.
Longest = Callable[[bool], tf.Tensor | None]

OPEN = "tfops_open"  # what follows is tfops's own work, which leaves the filler out
CLOSE = "tfops_close"  # what follows may be anyone's code
FIT = "tfops_fit"  # the amount of filler changes
INNER = "tfops_inner_rows"  # the splits of inner rows, which count the filler of the level above
CUT = "tfops_cut"  # what follows gets the real steps alone, in a shape that XLA sets as it runs
OWN = "tfops_own"  # work that knows about those rows


def is_compiled_whole() -> bool:
    """Whether the caller compiles this graph, so that its shapes are fixed and it can't raise."""
    return mode.current().inside_xla


def has_room() -> bool:
    """Whether ragged batches may have filler."""
    return mode.current().room


def in_jit() -> bool:
    """Whether `tfops.jit` is tracing. It raises for failed checks, and watches unknown code."""
    return mode.current().jit


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    with tf.name_scope(OWN) if in_jit() else contextlib.nullcontext():
        yield


def ragged_op(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public op, which opens its ragged arguments and closes its ragged results."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if not has_room():
            return function(*args, **kwargs)
        with own_work():
            named: Any = {name: opened(x) for name, x in kwargs.items()}
            return tf.nest.map_structure(closed, function(*map(opened, args), **named))

    return no_autograph(run)


def opened(x: Any) -> Any:
    """A ragged batch with zeros for filler. Anything else stays as it is."""
    if not (isinstance(x, tf.RaggedTensor) and has_room()):
        return x
    return x.with_flat_values(zeroed(x.flat_values, real_slots(x)))


def closed(x: Any) -> Any:
    """A ragged batch with copies of its first step for filler. Anything else stays as it is."""
    if not (isinstance(x, tf.RaggedTensor) and has_room()):
        return x
    values = handed_out(x.flat_values, real_slots(x))
    if x.ragged_rank == 1:
        return x.with_flat_values(values)
    with tf.name_scope(INNER):
        inner = [tf.identity(splits) for splits in x.nested_row_splits[1:]]
    inner_rows = tf.RaggedTensor.from_nested_row_splits(values, inner, validate=False)
    return x.with_values(inner_rows)


def real_slots(x: tf.RaggedTensor) -> tf.Tensor:
    """Which of the flat values are steps, and not filler."""
    if in_jit() and INNER in getattr(x.row_splits, "name", ""):
        raise ValueError(
            "Under `tfops.jit`, nested rows must be passed whole, since their `values` have rows "
            "of filler. tfops works on the innermost rows by itself. Received: inner rows alone"
        )
    with tf.name_scope(OPEN):
        end = tf.cast(x.nested_row_splits[-1][-1], tf.int32)
        return tf.range(tf.shape(x.flat_values)[0]) < end


def where_real(real: tf.Tensor, x: tf.Tensor, other: Any = None) -> tf.Tensor:
    """`x` in the slots that are `real`, and `other`, or zeros, in the rest."""
    other = tf.zeros([], x.dtype) if other is None else tf.cast(other, x.dtype)
    return with_shape(tf.where(aligned(real, x.shape.rank), x, other), x.shape)


def zeroed(values: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """`opened`, for flat values."""
    with tf.name_scope(OPEN):
        return where_real(real, values)


def handed_out(values: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """`closed`, for flat values."""
    with tf.name_scope(CLOSE):
        values = _with_copies(values, real)
        if in_jit() and values.shape[0] is not None:  # the slots are the axis of unknown size
            return tf.compat.v1.placeholder_with_default(values, [None, *values.shape[1:]])
        return values


def vouched(values: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """Flat values with copies for filler, for a layer or a loss that is known to handle it."""
    with tf.name_scope(OPEN):
        return _with_copies(values, real)


def _with_copies(x: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """With no real step to copy, floats get 0.5, at which most functions are finite."""
    first = where_real(real[:1], tf.stop_gradient(x[:1]), 0.5 if x.dtype.is_floating else None)
    return where_real(real, x, first)


def applied(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Call a user's function inside an op, on values that may include filler anywhere."""
    if not has_room():
        return function(x)
    every = tf.ones(tf.shape(x)[:1], tf.bool)
    return zeroed(function(handed_out(x, every)), every)


def fitted(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Flat `values` with as many slots as `like`, which has the same real steps."""
    with tf.name_scope(FIT):
        size = tf.shape(like)[0]
        return _with_copies(resized(values, size), tf.range(size) < tf.shape(values)[0])


def extended(splits: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Row splits with `size` entries: empty rows are added, or dropped, at the end."""
    return tf.gather(splits, tf.minimum(tf.range(size), tf.size(splits) - 1))


def cut_to_real(x: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """The real steps alone, in a shape that XLA bounds while it compiles and sets as it runs.

    XLA still stores every slot, and a few of its ops, such as `tf.roll`, read past the real ones.
    `tfops.jit` refuses those ops. For other callers the slots hold NaN, so that such a read gives
    NaN and not a plausible number.
    """
    # Put a slot of filler first. Any index that XLA adds is 0 or points at filler, so it then reads
    # NaN.
    x, real = (tf.pad(y, [[1, 0]] + [[0, 0]] * (y.shape.rank - 1)) for y in (x, real))
    x, places = where_real(real, x, math.nan if x.dtype.is_floating else 0), tf.where(real)[:, 0]
    with tf.name_scope(CUT):
        return tf.gather(x, places)


# The longest row, which padding needs. Each tensor of row splits carries its own `Longest`.


def set_longest(splits: tf.Tensor, longest: Longest) -> None:
    splits._tfops_longest = longest


def longest_of(splits: tf.Tensor) -> Longest | None:
    """None for rows that tfops neither was given nor made."""
    while not hasattr(splits, "_tfops_longest"):
        if not tf.is_symbolic_tensor(splits) or splits.op.type not in ("Cast", "Identity"):
            return None
        splits = splits.op.inputs[0]
    return splits._tfops_longest


def carry_longest(old: tf.Tensor, new: tf.Tensor, change: Callable[[Any], Any] | None) -> None:
    """Each new row's length is `change` of the old one's. With None, it is at most the old."""
    if not (has_room() and (longest := longest_of(old))):
        return

    def changed(exact: bool) -> tf.Tensor | None:
        if change is None:
            return None if exact else longest(False)
        length = longest(exact)
        return None if length is None else change(length)

    set_longest(new, changed)


def length_bound(splits: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """A length that no row exceeds, and that comes from shapes alone."""
    longest = longest_of(splits)
    return total if longest is None else longest(False)
