"""Softmax over ragged or masked sequences, as a layer."""

from typing import Any

from tfops import raw
from tfops._keras.base import StepLayer, for_layer, register
from tfops._keras.shapes import Shape


@register
class SequenceSoftmax(StepLayer):
    """Softmax over the real steps of each row, for each feature: the weights of attention pooling.

    Shapes:
        Ragged, nested or padded `[rows, steps, features...]` keeps its shape. Masked steps get 0.

    >>> x = tf.ragged.constant([[[3.0], [3.0]], [[7.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceSoftmax()(x).to_list()
    [[[0.5], [0.5]], [[1.0]]]
    """

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        steps = self._steps(inputs, mask)
        with for_layer(training):
            outputs = raw.sequence_softmax(steps.rows)
        self._penalise(outputs)
        return steps.restore(outputs.flat_values)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)
