"""Reshaping the features of each step, as a layer."""

from collections.abc import Sequence
from typing import Any

import keras

from tfops import raw
from tfops._keras.base import StepLayer, register
from tfops._keras.shapes import Shape, is_ragged, split_shape
from tfops._keras.steps import Steps
from tfops._ops.reshape import check_shape, infer_sizes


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

    _reads_rows = False

    def __init__(self, target_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = tuple(check_shape("target_shape", target_shape))

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        steps = Steps(inputs, mask, keep_masked=True)
        outputs = steps.restore(raw.reshape(steps.rows.flat_values, [0, *self.target_shape]))
        if self.activity_regularizer is not None:
            self._penalise(Steps(outputs, mask).rows)
        return outputs

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer, *infer_sizes("target_shape", list(self.target_shape), step))

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, inputs.dtype, ragged=is_ragged(inputs))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "target_shape": self.target_shape}
