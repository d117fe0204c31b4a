"""Pooling over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import RowLayer
from tfops.raw._sequence_pool import POOL_TYPES


@register
class SequencePool(RowLayer):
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

    _arguments = ("pool_type", "pad_value")

    def __init__(self, pool_type: str = "max", *, pad_value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool_type = checks.choice("pool_type", pool_type, POOL_TYPES)
        self.pad_value = checks.number("pad_value", pad_value)

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        return raw.sequence_pool(rows, self.pool_type, pad_value=self.pad_value)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._features(input_shape)
        outer, step = split_shape(input_shape)
        return (*outer[:-1], *step)
