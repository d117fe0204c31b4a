"""Reading a ragged or a masked batch as its real steps, and writing results back in its form."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, pad_to, with_shape
from tfops._core.packing import Packing, SparePacking, as_padded, as_rows
from tfops._core.rows import checked_splits, innermost_splits, is_compiled_whole, with_spare_row
from tfops._keras.private import with_logits


class Steps:
    """The real steps of `inputs`, as the ragged batch `rows`.

    A padded batch has its steps on axis 1, and without a `mask` they are all real. With
    `keep_masked`, `rows` holds the masked steps too.

    `keep_shapes` says that the caller can work on rows that end with a spare one. It gets those
    for a padded batch inside a function that XLA compiles, and `spare` is then true.
    """

    def __init__(
        self, inputs: Any, mask: Any, keep_masked: bool = False, keep_shapes: bool = False
    ) -> None:
        self.padded = not isinstance(inputs, tf.RaggedTensor)
        if self.padded and inputs.shape.rank < 2:
            raise ValueError(
                f"The input must have shape [rows, steps, ...]. Received: shape {inputs.shape}"
            )
        self.inputs, self.mask = inputs, mask
        self.spare = keep_shapes and self.padded and is_compiled_whole()
        self._packing = None
        if mask is not None and not keep_masked:
            self._packing = (SparePacking if self.spare else Packing)(_checked_mask(inputs, mask))
        self.rows = self.select(inputs)

    @property
    def row_count(self) -> tf.Tensor:
        """The number of outermost rows, without a spare one."""
        return tf.size(self.rows.row_splits) - (2 if self.spare else 1)

    def for_each_row(self, x: tf.Tensor) -> tf.Tensor:
        """`x`, which has an entry for each row, with zeros for a spare one."""
        return pad_to(x, tf.shape(x)[0] + 1) if self.spare else x

    def of_real_rows(self, x: tf.Tensor) -> tf.Tensor:
        """Undo `for_each_row`."""
        return with_shape(x[:-1], [self.inputs.shape[0], *x.shape[1:]]) if self.spare else x

    def select(self, x: tf.Tensor | tf.RaggedTensor) -> tf.RaggedTensor:
        """The real steps of `x`, which is laid out like the inputs."""
        rows = as_rows(x)
        if self._packing is not None:
            return self._packing.pack_rows(rows)
        return with_spare_row(rows.values, rows.row_splits) if self.spare else rows

    def restore(self, values: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        """Put one value for each real step in its place. Masked steps get zeros."""
        return with_logits(self._restored, values)

    def _restored(self, values: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        if self._packing is not None:
            values = self._packing.unpack(values)
        if self.padded:
            return as_padded(values, self.inputs)
        return self.inputs.with_flat_values(values)


def within_steps(mask: Any) -> bool:
    """Whether `mask` covers a padded axis inside each step of ragged rows."""
    return isinstance(mask, tf.RaggedTensor) and mask.flat_values.shape.rank > 1


def misfit(inputs: Any, mask: Any) -> str:
    return (
        "`mask` must have shape [rows, steps]; nested rows must be ragged at every level. After "
        "`ToPadded` or `SequenceTopK` on nested rows, put `ToRagged`, which drops the filler. "
        f"Received: shape {mask.shape} for an input of shape {inputs.shape}"
    )


def _checked_mask(inputs: Any, mask: Any) -> tf.Tensor:
    ragged = isinstance(inputs, tf.RaggedTensor)
    if mask.shape.rank != (inputs.ragged_rank + 1 if ragged else 2):
        raise ValueError(misfit(inputs, mask))
    mask = on_host(tf.cast)(checks.same_steps("mask", mask, inputs, "the input"), tf.bool)
    if not ragged:
        return mask
    total = tf.shape(inputs.flat_values)[0]
    return checks.after(checked_splits("inputs", total, innermost_splits(inputs)), mask.flat_values)
