"""TensorFlow's `x + y`, `x[:, 1:]` and `where` on ragged tensors, in fixed shapes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfops._core import checks, room
from tfops._core.packing import packing_for
from tfops._core.private import (
    aligning_ragged_operands,
    choosing_ragged_values,
    slicing_ragged_rows,
)
from tfops._core.rows import slots_of

_ALL = slice(None)


@contextlib.contextmanager
def operators_with_filler() -> Iterator[None]:
    with (
        aligning_ragged_operands(_aligned),
        slicing_ragged_rows(_sliced),
        choosing_ragged_values(_chosen),
    ):
        yield


def _has_filler(x: Any) -> bool:
    """False for the tensors of any other graph or thread."""
    return isinstance(x, tf.RaggedTensor) and room.in_jit() and bool(room.longest_of(x.row_splits))


def _aligned(operands: list[Any]) -> list[Any]:
    """Give the ragged operands of one of TensorFlow's ops the very same rows and filler."""
    first = next(filter(_has_filler, operands), None)

    def aligned(x: Any) -> Any:
        if first is None or x is first or getattr(x, "ragged_rank", 0) != first.ragged_rank:
            return x
        x = checks.same_steps("y", x, first, "`x` in an operation such as `x + y`")
        return first.with_flat_values(x.flat_values)

    return list(map(aligned, operands))


def _chosen(original: Callable[..., Any], *operands: Any) -> Any:
    """`tf.where` for ragged tensors of one rank, and dense ones that broadcast over a step."""
    first: Any = next(filter(_has_filler, operands), None)

    def fits(x: Any) -> bool:
        if isinstance(x, tf.RaggedTensor):
            return (x.ragged_rank, x.shape.rank) == (first.ragged_rank, first.shape.rank)
        return x.shape.rank < first.flat_values.shape.rank

    if first is None or not all(map(fits, operands)):
        return original(*operands)
    values = (getattr(x, "flat_values", x) for x in _aligned(list(operands)))
    return first.with_flat_values(tf.where(*values))


def _sliced(original: Callable[..., Any], x: tf.RaggedTensor, key: Any) -> Any:
    """`x[:, start:stop, ...]` for integer bounds. Any other key takes TensorFlow's way."""
    rows, steps, *rest = key if isinstance(key, tuple) and len(key) > 1 else (None, None)
    if not (_is_run(rows) and rows == _ALL and _is_run(steps) and steps != _ALL):
        return original(x, key)
    if not _has_filler(x) or x.ragged_rank > 1:
        return original(x, key)
    x = room.opened(x)
    slots = slots_of(tf.cast(x.row_splits, tf.int32), tf.shape(x.values)[0])

    def place(bound: int) -> Any:
        bound = max(min(bound, checks.MAX_STEPS), -checks.MAX_STEPS)
        return slots.length + bound if bound < 0 else tf.minimum(bound, slots.length)

    stop = slots.length if steps.stop is None else place(steps.stop)
    kept = (slots.step >= place(steps.start or 0)) & (slots.step < stop)
    return original(packing_for(kept).pack_rows(x), (_ALL, _ALL, *rest))


def _is_run(key: Any) -> bool:
    if not isinstance(key, slice):
        return False
    return all(isinstance(x, int | None) for x in (key.start, key.stop, key.step)) and key.step in (
        None,
        1,
    )
