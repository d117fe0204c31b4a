"""The base of the layers that convolve sequences."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._keras.filter_layer import FilterLayer
from tfops._keras.shapes import Shape
from tfops._keras.steps import Steps
from tfops._keras.window_layer import single
from tfops._ops.conv import group_width
from tfops._ops.window import PADDINGS, check_window, place_window


class ConvLayer(FilterLayer):
    """Holds `SequenceConv`'s arguments and weights."""

    _arguments: tuple[str, ...] = (
        "filters",
        "kernel_size",
        "strides",
        "padding",
        "dilation_rate",
        "groups",
        "context_start",
        "padding_trainable",
    )

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        strides: int,
        padding: str,
        dilation_rate: int,
        groups: int,
        context_start: int | None,
        padding_trainable: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = checks.integer("filters", filters, 1)
        self._outputs = (self.filters,)
        self.groups = self.filters // group_width(groups, self.filters, "`filters`")
        self.padding = checks.choice("padding", padding, PADDINGS)
        sizes = map(single, (kernel_size, strides, dilation_rate))
        window = check_window(("kernel_size", "strides", "dilation_rate"), *sizes)
        if context_start is not None and padding != "same":
            raise ValueError(
                "`context_start` places the window itself, so `padding` must keep its default. "
                f"Received: context_start={context_start!r}, padding={padding!r}"
            )
        window = place_window(window, context_start, padding if context_start is None else None)
        if padding_trainable and window.up + window.down == 0:
            raise ValueError(
                "`padding_trainable` needs a window that can leave the row. "
                f"Received: kernel_size={window.size}, padding={padding!r}"
            )
        self.kernel_size, self.strides = window.size, window.stride
        self.dilation_rate = window.dilation
        self.context_start = None if context_start is None else window.start
        self.padding_trainable = padding_trainable
        self._window = window

    def build(self, input_shape: Shape) -> None:
        features = self._features(input_shape)
        shape = (self.kernel_size, group_width(self.groups, features, "the features"), self.filters)
        self._add_kernel_and_bias(shape, self.kernel_initializer)
        self.padding_data = None
        if self.padding_trainable:
            rows = self._window.up + self._window.down
            self.padding_data = self.add_weight(
                name="padding_data", shape=(rows, features), initializer="zeros"
            )

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        self._features(inputs.shape, self.kernel.shape[1] * self.groups)
        steps = self._steps(checks.floats("inputs", inputs), mask)
        if steps.rows.flat_values.shape.rank != 2:
            raise ValueError(
                f"The input of `{self.name}` must have one axis of features; nested rows must be "
                f"ragged. Received: shape {inputs.shape}"
            )
        return steps, {}

    def _convolution(self, dtype: tf.DType) -> dict[str, Any]:
        """The arguments of `raw.sequence_conv`, other than the input."""
        return {
            "filter": tf.reshape(checks.weights("kernel", self.kernel, dtype), [-1, self.filters]),
            "padding_data": self.padding_data,
            "context_length": self.kernel_size,
            "context_start": self.context_start or 0,
            "context_stride": self.strides,
            "dilation": self.dilation_rate,
            "padding": self.padding if self.context_start is None else None,
            "groups": self.groups,
        }
