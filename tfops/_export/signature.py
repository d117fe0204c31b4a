"""Naming the tensors of a serving signature, and taking ragged ones apart and together."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfops._core import checks


def leaf_names(structure: Any, given: list[Any], stem: str) -> list[str]:
    """A name for each leaf, in the order of `tf.nest.flatten`."""
    if isinstance(structure, dict):
        leaves = [(key, tf.nest.flatten(structure[key])) for key in sorted(structure)]
        return [
            f"{key}_{i}" if len(x) > 1 else str(key) for key, x in leaves for i in range(len(x))
        ]
    return [name or f"{stem}_{i}" for i, name in enumerate(given)]


def _part_names(name: str, ragged_rank: int) -> list[str]:
    deeper = [f"{name}_row_splits_{level}" for level in range(1, ragged_rank)]
    return [f"{name}_values", f"{name}_row_splits", *deeper]


def plain_specs(name: str, spec: Any) -> list[tuple[str, tf.TensorSpec]]:
    if isinstance(spec, tf.TensorSpec):
        return [(name, tf.TensorSpec(spec.shape, spec.dtype, name))]
    values, *splits = _part_names(name, spec.ragged_rank)
    shape = [None, *spec.shape[spec.ragged_rank + 1 :]]
    return [
        (values, tf.TensorSpec(shape, spec.dtype, values)),
        *((part, tf.TensorSpec([None], tf.int64, part)) for part in splits),
    ]


def plain_tensors(name: str, x: Any) -> list[tuple[str, tf.Tensor]]:
    if not isinstance(x, tf.RaggedTensor):
        return [(name, x)]
    parts = [x.flat_values, *(tf.cast(splits, tf.int64) for splits in x.nested_row_splits)]
    return list(zip(_part_names(name, x.ragged_rank), parts, strict=True))


def assemble(name: str, spec: Any, tensors: Iterator[tf.Tensor]) -> Any:
    """Take one input from `tensors`, checking any row splits: they come from a client."""
    x = next(tensors)
    if isinstance(spec, tf.RaggedTensorSpec):
        for splits in reversed([next(tensors) for _ in range(spec.ragged_rank)]):
            total = x.nrows(tf.int32) if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0]
            splits = tf.cast(checks.row_splits(name, splits, total), spec.row_splits_dtype)
            x = tf.RaggedTensor.from_row_splits(x, splits, validate=False)
    return x


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError(
            "The tensors of the signature must have distinct names. "
            f"Received: {[name for name, _ in pairs]}"
        )
    return dict(pairs)
