"""Numbering the steps of each row, as a layer."""

import keras
import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import StepLayer


@register
class SequencePositions(StepLayer):
    """Each real step's place in its row, from 0, ready for an `Embedding`.

    Shapes:
        Ragged, nested or padded `[rows, steps, ...]`, of any dtype, gives int32 `[rows, steps]`.
        Masked steps aren't counted, and get 0.

    >>> tfops.layers.SequencePositions()(tf.ragged.constant([[4, 1, 7], [], [2]])).to_list()
    [[0, 1, 2], [], [0]]
    """

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return raw.sequence_positions(rows)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return split_shape(input_shape)[0]

    def _output_dtype(self, first: keras.KerasTensor) -> str:
        return "int32"
