"""k-max pooling over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._core.indexing import on_host, with_shape
from tfops._core.rows import lengths_of
from tfops._keras.base import register
from tfops._keras.quirks.masks import with_mask
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import RowLayer
from tfops._keras.steps import Steps
from tfops._ops.top_k import MAX_K


@register
class SequenceTopK(RowLayer):
    """For each feature, keep a row's `k` largest values, in their own order.

    This is the k-max pooling of Kalchbrenner et al. (arXiv:1404.2188). The earlier of equals wins.

    Args:
        k: How many values to keep.
        pad_value: What follows the values of a row with fewer than `k` steps.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives dense `[rows, k, features...]`, with a
        mask that leaves out each `pad_value`. Nested rows keep their outer levels, with no mask.

    >>> x = tf.ragged.constant([[[2.0], [1.0], [3.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceTopK(2)(x).numpy().tolist()
    [[[2.0], [3.0]], [[5.0], [0.0]]]
    """

    _arguments = ("k", "pad_value")
    _makes_mask = True

    def __init__(self, k: int, *, pad_value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = checks.integer("k", k, 1, MAX_K)
        self.pad_value = checks.number("pad_value", pad_value)

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        return raw.sequence_top_k(rows, self.k, pad_value=self.pad_value)

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        outputs = super()._restore(outputs, steps)
        if steps.rows.ragged_rank > 1:
            return outputs
        splits, count = steps.rows.row_splits, steps.row_count

        @on_host
        def real() -> tf.Tensor:
            found = tf.range(self.k, dtype=splits.dtype) < lengths_of(splits)[:count, None]
            return with_shape(found, outputs.shape[:2])

        return with_mask(outputs, real())

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._features(input_shape)
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self.k, *step)
