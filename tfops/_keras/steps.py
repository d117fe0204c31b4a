"""Reading a ragged or a masked batch as its real steps, and writing results back in its form."""

from typing import Any

import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host
from tfops._core.packing import as_padded, as_rows, packing_for
from tfops._core.room import closed, in_jit, is_compiled_whole, opened, real_slots, zeroed
from tfops._core.rows import checked_splits, innermost_splits
from tfops._keras.private import with_logits


class Steps:
    """The real steps of `inputs`, as the ragged batch `rows`.

    A padded batch has its steps on axis 1, and without a `mask` they are all real. With
    `keep_masked`, `rows` holds the masked steps too.

    `allow_room` says that the caller can work on rows with filler. It gets those for a padded batch
    inside a function that XLA compiles, and always in `tfops.jit`. `room` is then true.
    """

    are_like = False  # whether these are the steps of a `like`, on which the outputs lie

    def __init__(
        self, inputs: Any, mask: Any, keep_masked: bool = False, allow_room: bool = False
    ) -> None:
        self.padded = not isinstance(inputs, tf.RaggedTensor)
        if self.padded and inputs.shape.rank < 2:
            raise ValueError(
                f"The input must have shape [rows, steps, ...]. Received: shape {inputs.shape}"
            )
        self.inputs, self.mask = inputs, mask
        self.room = in_jit() or (allow_room and self.padded and is_compiled_whole())
        self._packing = None
        if mask is not None and not keep_masked:
            with mode.with_room(self.room):
                self._packing = packing_for(_checked_mask(inputs, mask))
        self.rows = self.select(inputs)

    @property
    def row_count(self) -> tf.Tensor:
        """The number of outermost rows."""
        return tf.size(self.rows.row_splits) - 1

    def select(self, x: tf.Tensor | tf.RaggedTensor) -> tf.RaggedTensor:
        """The real steps of `x`, which is laid out like the inputs."""
        with mode.with_room(self.room):
            if self._packing is not None:
                return self._packing.pack_rows(as_rows(x))
            return closed(as_rows(x)) if self.padded else x

    def restore(self, values: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        """Put one value for each real step in its place. Masked steps get zeros."""
        with mode.with_room(self.room):
            return with_logits(self._restored, values)

    def _restored(self, values: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        if self._packing is not None:
            values = self._packing.unpack(values)
        elif self.padded and self.room:  # which has no filler after all
            values = zeroed(values, real_slots(self.rows))
        if self.padded:
            return as_padded(values, self.inputs)
        return closed(self.inputs.with_flat_values(values))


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
    mask = opened(mask)
    total = tf.shape(mask.flat_values)[0]
    return checks.after(checked_splits("inputs", total, innermost_splits(inputs)), mask.flat_values)
