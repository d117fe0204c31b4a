"""Softmax over ragged or masked sequences, as a layer."""

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import StepLayer


@register
class SequenceSoftmax(StepLayer):
    """Softmax over the real steps of each row, for each feature: the weights of attention pooling.

    Shapes:
        Ragged, nested or padded `[rows, steps, features...]` keeps its shape. Masked steps get 0.

    >>> x = tf.ragged.constant([[[3.0], [3.0]], [[7.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceSoftmax()(x).to_list()
    [[[0.5], [0.5]], [[1.0]]]
    """

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return raw.sequence_softmax(rows)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)
