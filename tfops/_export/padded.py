"""The form of `serving_padded`: a ragged tensor is its padded rows and their lengths.

Every tensor then has the rows on its first axis, as a server's batching and REST's row format need.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.packing import Packing, as_rows, pad_rows, padding_mask
from tfops._core.rows import lengths_of


def specs(name: str, spec: Any) -> list[tuple[str, tf.TensorSpec]]:
    parts = [(name, tf.TensorSpec(spec.shape, spec.dtype, name))]
    if isinstance(spec, tf.RaggedTensorSpec):
        parts.append(
            (f"{name}_lengths", tf.TensorSpec(spec.shape[:1], tf.int32, f"{name}_lengths"))
        )
    return parts


def tensors(name: str, x: Any) -> list[tuple[str, tf.Tensor]]:
    if not isinstance(x, tf.RaggedTensor):
        return [(name, x)]
    lengths = tf.cast(lengths_of(x.row_splits), tf.int32)
    return [(name, pad_rows(x.values, padding_mask(x))), (f"{name}_lengths", lengths)]


def assemble(name: str, spec: Any, given: Iterator[tf.Tensor]) -> Any:
    """Take one input from `given`, checking any lengths: they come from a client."""
    x = next(given)
    if not isinstance(spec, tf.RaggedTensorSpec):
        return x
    lengths, (rows, width) = next(given), checks.padded_size(name, x)
    lengths = checks.require(
        lengths,
        tf.equal(tf.size(lengths), rows) & tf.reduce_all((lengths >= 0) & (lengths <= width)),
        f"`{name}_lengths` must have a length for each row of `{name}`, from 0 to its padded "
        "length. Received: {} for shape {}",
        lengths,
        tf.shape(x),
    )
    ragged = Packing(tf.range(width) < lengths[:, None]).pack_rows(as_rows(x))
    return ragged.with_row_splits_dtype(spec.row_splits_dtype)
