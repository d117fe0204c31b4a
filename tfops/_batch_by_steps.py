"""Batching a dataset by its number of steps, and not by its number of rows."""

from typing import Any

import tensorflow as tf

from tfops._core import checks

READ_AHEAD = 64  # examples


def batch_by_steps(dataset: tf.data.Dataset, max_steps: int) -> tf.data.Dataset:
    """Make ragged batches that hold at most `max_steps` steps, with the examples in their order.

    Each batch takes as many examples as fit, rounded down to a power of two, so that `tfops.jit`
    compiles for only a few numbers of rows. An example with more steps is a batch by itself, and
    none is dropped. It reads only a little ahead, so it may follow `repeat()`.

    Args:
        dataset: Single examples: tensors, or tuples or dicts of them. Each component of unknown
            length becomes ragged, and the limit holds for each. In nested rows it holds for the
            innermost steps.
        max_steps: The most steps, or nodes, in a batch. It limits the number of rows too.

    >>> examples = tf.data.Dataset.from_tensor_slices([1, 2, 3, 9, 1]).map(tf.range)
    >>> [x.row_lengths().numpy().tolist() for x in tfops.batch_by_steps(examples, 5)]
    [[1, 2], [3], [9], [1]]
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"`dataset` must be a `tf.data.Dataset`. Received: a {type(dataset).__name__}"
        )
    max_steps = checks.integer("max_steps", max_steps, 1, checks.MAX_STEPS)
    chunks = _chunks(dataset)
    nothing = tf.nest.map_structure(_empty, chunks.element_spec)

    def parts(batch: Any) -> tuple[tf.Tensor, ...]:  # the state of a scan can't be ragged
        return tuple(tf.nest.flatten(batch, expand_composites=True))

    def cut(state: tuple[tf.Tensor, ...], chunk: tuple[Any, tf.Tensor]) -> Any:
        waiting = tf.nest.pack_sequence_as(chunks.element_spec, state, expand_composites=True)
        joined = tf.nest.map_structure(_joined, waiting, chunk[0])
        bounds = _bounds(joined, max_steps, is_last=chunk[1])
        return parts(_rows(joined, bounds[-1], None)), (joined, bounds)

    def batches(joined: Any, bounds: tf.Tensor) -> tf.data.Dataset:
        pairs = tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:]))
        return pairs.map(lambda begin, end: _rows(joined, begin, end))

    flagged = tf.data.Dataset.zip(chunks, tf.data.Dataset.from_tensors(False).repeat())
    end = tf.data.Dataset.from_tensors((nothing, True))
    return flagged.concatenate(end).scan(parts(nothing), cut).flat_map(batches)


def _chunks(dataset: tf.data.Dataset) -> tf.data.Dataset:
    specs = tf.nest.flatten(dataset.element_spec)
    known = all(isinstance(x, tf.TensorSpec | tf.RaggedTensorSpec) for x in specs)
    if (
        not known
        or any(x.shape.rank is None for x in specs)
        or not any(None in x.shape.as_list() for x in specs)
    ):
        raise ValueError(
            "`dataset` must give single examples, of dense or ragged tensors of known ranks, and "
            f"at least one must have an unknown length. Received: {dataset.element_spec}"
        )
    return dataset.ragged_batch(READ_AHEAD)


def _empty(spec: tf.TypeSpec) -> Any:
    """A batch with no rows."""
    levels = getattr(spec, "ragged_rank", 0)
    values = tf.zeros([0, *spec.shape[levels + 1 :]], spec.dtype)
    splits = [tf.zeros([1], spec.row_splits_dtype) for _ in range(levels)]
    return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)


def _joined(first: Any, second: Any) -> Any:
    if not isinstance(first, tf.RaggedTensor):
        return tf.concat([first, second], 0)
    splits = tf.concat([first.row_splits, first.row_splits[-1] + second.row_splits[1:]], 0)
    return tf.RaggedTensor.from_row_splits(
        _joined(first.values, second.values), splits, validate=False
    )


def _rows(batch: Any, begin: tf.Tensor, end: tf.Tensor | None) -> Any:
    return tf.nest.map_structure(lambda x: x[begin:end], batch)


def _bounds(batch: Any, max_steps: int, is_last: tf.Tensor) -> tf.Tensor:
    """Where to cut `batch`. The rows after the last cut wait, since more may fit with them."""
    ragged = [x for x in tf.nest.flatten(batch) if isinstance(x, tf.RaggedTensor)]
    totals = [_steps_before(x) for x in ragged]
    rows = tf.size(totals[0], tf.int64) - 1
    totals = tf.stack([*totals, tf.range(rows + 1)])
    powers = tf.constant([2**n for n in range(29)], tf.int64)

    def fitting(begin: tf.Tensor) -> tf.Tensor:
        ends = tf.searchsorted(totals, totals[:, begin, None] + max_steps, "right", tf.int64)
        return tf.reduce_min(ends) - 1 - begin

    def is_ready(bounds: tf.Tensor) -> tf.Tensor:
        left = rows - bounds[-1]
        return (left > 0) & (is_last | (fitting(bounds[-1]) < left))

    def add_cut(bounds: tf.Tensor) -> list[tf.Tensor]:
        size = tf.reduce_max(tf.where(powers <= fitting(bounds[-1]), powers, 1))
        return [tf.concat([bounds, bounds[-1:] + size], 0)]

    return tf.while_loop(is_ready, add_cut, [tf.zeros([1], tf.int64)], [tf.TensorShape([None])])[0]


def _steps_before(x: tf.RaggedTensor) -> tf.Tensor:
    """For each row, and for the end: the innermost steps before it."""
    places, *inner = x.nested_row_splits
    for splits in inner:
        places = tf.gather(splits, places)
    return tf.cast(places, tf.int64)
