"""k-max pooling over ragged or masked sequences, as a layer."""

from typing import Any

import keras

from tfops import raw
from tfops._core import checks
from tfops._keras.base import StepLayer, for_layer, register
from tfops._keras.shapes import Shape, is_nested, split_shape
from tfops._ops.top_k import MAX_K


@register
class SequenceTopK(StepLayer):
    """For each feature, keep a row's `k` largest values, in their own order.

    This is the k-max pooling of Kalchbrenner et al. (arXiv:1404.2188). The earlier of equals wins.

    Args:
        k: How many values to keep.
        pad_value: What follows the values of a row with fewer than `k` steps.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives dense `[rows, k, features...]`, with no
        mask. Nested rows keep their outer levels.

    >>> x = tf.ragged.constant([[[2.0], [1.0], [3.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceTopK(2)(x).numpy().tolist()
    [[[2.0], [3.0]], [[5.0], [0.0]]]
    """

    _uses_up_mask = True

    def __init__(self, k: int, *, pad_value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = checks.integer("k", k, 1, MAX_K)
        self.pad_value = checks.number("pad_value", pad_value)

    def build(self, input_shape: Shape) -> None:
        self._features(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        rows = self._steps(inputs, mask).rows
        with for_layer(training):
            outputs = raw.sequence_top_k(rows, self.k, pad_value=self.pad_value)
        self._penalise(outputs)
        return outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self.k, *step)

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, inputs.dtype, ragged=is_nested(inputs))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "pad_value": self.pad_value}
