"""Reshaping the features of each step, as a layer."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps, within_steps
from tfops.raw._reshape import check_shape, infer_sizes


@register
class RaggedReshape(StepLayer):
    """Reshape each step's features and keep the rows.

    Args:
        target_shape: The new shape of one step. One entry may be -1, which is inferred, and 0
            copies that dimension.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives `[rows, steps, *target_shape]`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.zeros([3, 6]), [1, 2])
    >>> tfops.layers.RaggedReshape((2, -1))(x).shape
    TensorShape([2, None, 2, 3])
    """

    _arguments = ("target_shape",)
    _reads_rows = _needs_mask = False

    def __init__(self, target_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = tuple(check_shape("target_shape", target_shape))

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        self._check_mask(inputs, mask)
        return Steps(inputs, mask, keep_masked=True), {}

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return raw.reshape(rows, [0, *self.target_shape])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None if within_steps(mask) else mask

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer, *infer_sizes("target_shape", list(self.target_shape), step))
