"""The form of `serving_padded`: a ragged tensor is its padded rows and their lengths.

Every tensor then has the rows on its first axis, as a server's batching and REST's row format need.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import aligned, with_shape
from tfops._core.packing import Packing, as_rows, pad_rows, padding_mask
from tfops._core.rows import lengths_of


@dataclasses.dataclass
class Filled:
    """A dense input that the model masks where it holds `fill`.

    It needs lengths too, since a server that joins requests pads them with other values.
    """

    spec: tf.TensorSpec
    fill: Any
    ragged_rank = 1

    @property
    def shape(self) -> tf.TensorShape:
        return self.spec.shape

    @property
    def dtype(self) -> tf.DType:
        return self.spec.dtype


def specs(name: str, spec: Any) -> list[tuple[str, tf.TensorSpec]]:
    parts = [(name, tf.TensorSpec(spec.shape, spec.dtype, name))]
    if not isinstance(spec, tf.TensorSpec):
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
    if isinstance(spec, tf.TensorSpec):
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
    real = tf.range(width) < lengths[:, None]
    if isinstance(spec, Filled):
        fill = tf.constant(spec.fill) if x.dtype == tf.string else tf.cast(spec.fill, x.dtype)
        return with_shape(tf.where(aligned(real, x.shape.rank), x, fill), x.shape)
    ragged = Packing(real).pack_rows(as_rows(x))
    return ragged.with_row_splits_dtype(spec.row_splits_dtype)
