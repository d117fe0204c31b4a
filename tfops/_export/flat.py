"""The form of `serving_default`: a ragged tensor is its values and its row splits."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfops._core import checks


def _part_names(name: str, ragged_rank: int) -> list[str]:
    deeper = [f"{name}_row_splits_{level}" for level in range(1, ragged_rank)]
    return [f"{name}_values", f"{name}_row_splits", *deeper]


def specs(name: str, spec: Any) -> list[tuple[str, tf.TensorSpec]]:
    if isinstance(spec, tf.TensorSpec):
        return [(name, tf.TensorSpec(spec.shape, spec.dtype, name))]
    values, *splits = _part_names(name, spec.ragged_rank)
    shape = [None, *spec.shape[spec.ragged_rank + 1 :]]
    return [
        (values, tf.TensorSpec(shape, spec.dtype, values)),
        *((part, tf.TensorSpec([None], tf.int64, part)) for part in splits),
    ]


def tensors(name: str, x: Any) -> list[tuple[str, tf.Tensor]]:
    if not isinstance(x, tf.RaggedTensor):
        return [(name, x)]
    parts = [x.flat_values, *(tf.cast(splits, tf.int64) for splits in x.nested_row_splits)]
    return list(zip(_part_names(name, x.ragged_rank), parts, strict=True))


def assemble(name: str, spec: Any, given: Iterator[tf.Tensor]) -> Any:
    """Take one input from `given`, checking any row splits: they come from a client."""
    x = next(given)
    if isinstance(spec, tf.RaggedTensorSpec):
        for splits in reversed([next(given) for _ in range(spec.ragged_rank)]):
            total = x.nrows(tf.int32) if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0]
            splits = tf.cast(checks.row_splits(name, splits, total), spec.row_splits_dtype)
            x = tf.RaggedTensor.from_row_splits(x, splits, validate=False)
    return x
