"""Pooling over windows of ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import WindowLayer, single
from tfops.raw._sequence_window_pool import POOL_TYPES, check_pool_window


@register
class SequenceWindowPool(WindowLayer):
    """`MaxPooling1D` or `AveragePooling1D` applied to each row alone.

    Args:
        pool_size: The number of steps in a window.
        strides: The distance between windows, which is `pool_size` by default.
        padding: `"same"`, or `"valid"`, under which a row shorter than the window becomes empty.
        pool_type: `"max"`, or `"average"` or `"mean"`.

    Shapes:
        Ragged `[rows, (steps), features...]` gives ragged `[rows, (windows), features...]`, and
        rows may be nested. Padded input gives padded output and a mask, as from `SequenceConv`.

    >>> x = tf.ragged.constant([[[1.0], [3.0], [2.0], [0.0]], [[5.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceWindowPool(2)(x).to_list()
    [[[3.0], [2.0]], []]
    """

    _arguments = ("pool_size", "strides", "padding", "pool_type")

    def __init__(
        self,
        pool_size: int = 2,
        strides: int | None = None,
        padding: str = "valid",
        *,
        pool_type: str = "max",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._window = check_pool_window(single(pool_size), single(strides), padding)
        self.pool_size, self.strides, self.padding = self._window.size, self._window.stride, padding
        self.pool_type = checks.choice("pool_type", pool_type, POOL_TYPES)

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return raw.sequence_window_pool(
            rows, self.pool_size, self.strides, self.padding, pool_type=self.pool_type
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._features(input_shape)
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self._output_steps(outer[-1]), *step)
