"""Pooling over ragged or masked sequences, as a layer."""

from typing import Any

import keras

from tfops import raw
from tfops._core import checks
from tfops._keras.base import StepLayer, for_layer, register
from tfops._keras.shapes import Shape, is_nested, split_shape
from tfops._ops.pool import POOL_TYPES


@register
class SequencePool(StepLayer):
    """Reduce the real steps of each row, or the nodes of each tree, to one.

    Args:
        pool_type: `"max"`, `"sum"`, `"average"` or `"mean"`, `"sqrt"` (the sum over the root of the
            length), `"first"` or `"last"`.
        pad_value: The result for an empty row.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives `[rows, features...]`. Nested ragged
        rows lose their innermost level.

    >>> x = tf.ragged.constant([[[1.0], [3.0]], []], ragged_rank=1)
    >>> tfops.layers.SequencePool("max")(x).numpy().tolist()
    [[3.0], [0.0]]
    """

    _uses_up_mask = True

    def __init__(self, pool_type: str = "max", *, pad_value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool_type = checks.choice("pool_type", pool_type, POOL_TYPES)
        self.pad_value = checks.number("pad_value", pad_value)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        rows = self._steps(inputs, mask).rows
        with for_layer(training):
            outputs = raw.sequence_pool(rows, self.pool_type, pad_value=self.pad_value)
        self._penalise(outputs)
        return outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._features(input_shape)
        outer, step = split_shape(input_shape)
        return (*outer[:-1], *step)

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, inputs.dtype, ragged=is_nested(inputs))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pool_type": self.pool_type, "pad_value": self.pad_value}
