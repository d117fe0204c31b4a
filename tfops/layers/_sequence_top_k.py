"""k-max pooling over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._core.indexing import on_host, with_shape
from tfops._core.room import closed
from tfops._core.rows import innermost_splits, lengths_of
from tfops._keras.base import register
from tfops._keras.private import with_mask
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import RowLayer
from tfops._keras.steps import Steps
from tfops.raw._sequence_top_k import MAX_K


@register
class SequenceTopK(RowLayer):
    """For each feature, keep a row's `k` largest values, in their own order.

    This is the k-max pooling of Kalchbrenner et al. (arXiv:1404.2188). The earlier of equals wins.

    Args:
        k: How many values to keep.
        pad_value: What follows the values of a row with fewer than `k` steps.
        mask_filler: Whether to mask each `pad_value`, so that later layers skip it.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives dense `[rows, k, features...]`, with a
        mask. Nested rows keep their outer levels; `ToRagged` then drops the filler.

    >>> x = tf.ragged.constant([[[2.0], [1.0], [3.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceTopK(2)(x).numpy().tolist()
    [[[2.0], [3.0]], [[5.0], [0.0]]]
    """

    _arguments = ("k", "pad_value", "mask_filler")

    def __init__(
        self, k: int, *, pad_value: float = 0.0, mask_filler: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.k = checks.integer("k", k, 1, MAX_K)
        self.pad_value = checks.number("pad_value", pad_value)
        self.mask_filler = self._makes_mask = mask_filler

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        return raw.sequence_top_k(rows, self.k, pad_value=self.pad_value)

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        outputs = super()._restore(outputs, steps)
        if not self.mask_filler:
            return outputs
        splits, values = innermost_splits(steps.rows), getattr(outputs, "flat_values", outputs)

        @on_host
        def real() -> tf.Tensor:
            found = tf.range(self.k, dtype=splits.dtype) < lengths_of(splits)[:, None]
            return with_shape(found, values.shape[:2])

        nested = values is not outputs
        return with_mask(outputs, closed(outputs.with_flat_values(real())) if nested else real())

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._features(input_shape)
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self.k, *step)
