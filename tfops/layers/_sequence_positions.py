"""Numbering the steps of each row, as a layer."""

from typing import Any

import keras

from tfops import raw
from tfops._keras.base import StepLayer, for_layer, register
from tfops._keras.shapes import Shape, is_ragged, split_shape


@register
class SequencePositions(StepLayer):
    """Each real step's place in its row, from 0, ready for an `Embedding`.

    Shapes:
        Ragged, nested or padded `[rows, steps, ...]`, of any dtype, gives int32 `[rows, steps]`.
        Masked steps aren't counted, and get 0.

    >>> tfops.layers.SequencePositions()(tf.ragged.constant([[4, 1, 7], [], [2]])).to_list()
    [[0, 1, 2], [], [0]]
    """

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        steps = self._steps(inputs, mask)
        with for_layer(training):
            return steps.restore(raw.sequence_positions(steps.rows).flat_values)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return split_shape(input_shape)[0]

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, "int32", ragged=is_ragged(inputs))
