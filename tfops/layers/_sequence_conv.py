"""Convolution over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._core.packing import Packing, as_padded
from tfops._keras.base import for_layer, register
from tfops._keras.filter_layer import FilterLayer
from tfops._keras.quirks.masks import comes_later
from tfops._keras.shapes import Shape
from tfops._keras.steps import Steps
from tfops._ops.conv.window import PADDINGS, check_window, place_window


@register
class SequenceConv(FilterLayer):
    """`Conv1D` applied to each row alone, with the same `[kernel_size, features, filters]` kernel.

    Args:
        filters: The number of output features.
        kernel_size: The number of steps in a window.
        strides: The distance between windows.
        padding: `"same"`, `"causal"` or `"valid"`, under which a row shorter than the window
            becomes empty.
        dilation_rate: The distance between the steps of a window.
        context_start: The offset of a window's first step, in place of `padding`. PaddlePaddle's
            layer uses `-(kernel_size // 2)`.
        padding_trainable: Whether to read a third weight, `padding_data`, outside each row in
            place of zeros.
        activation, use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Ragged `[rows, (steps), features]` gives ragged `[rows, (new steps), filters]`, and rows may
        be nested. Padded input gives padded output and a mask. Real steps stay in their places,
        unless the rows shrink, when they move to the front.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([7, 8]), [5, 0, 2])
    >>> y = tfops.layers.SequenceConv(16, 3, strides=2, activation="relu")(x)
    >>> y.shape, y.row_lengths().numpy()
    (TensorShape([3, None, 16]), array([3, 0, 1]))
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        strides: int = 1,
        padding: str = "same",
        dilation_rate: int = 1,
        context_start: int | None = None,
        padding_trainable: bool = False,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            activity_regularizer=activity_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.filters = checks.integer("filters", filters, 1)
        self._outputs = (self.filters,)
        self.padding = checks.choice("padding", padding, PADDINGS)
        sizes = map(_single, (kernel_size, strides, dilation_rate))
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
        shape = (self.kernel_size, features, self.filters)
        self._add_kernel_and_bias(shape, self.kernel_initializer)
        self.padding_data = None
        if self.padding_trainable:
            rows = self._window.up + self._window.down
            self.padding_data = self.add_weight(
                name="padding_data", shape=(rows, features), initializer="zeros"
            )

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        self._features(inputs.shape, self.kernel.shape[1])
        steps = Steps(checks.floats("inputs", inputs), mask)
        if steps.rows.flat_values.shape.rank != 2:
            raise ValueError(
                f"The input of `{self.name}` must have one axis of features; nested rows must be "
                f"ragged. Received: shape {inputs.shape}"
            )
        kernel = checks.weights("kernel", self.kernel, inputs.dtype)
        with for_layer(training):
            outputs = raw.sequence_conv(
                steps.rows,
                tf.reshape(kernel, [self.kernel_size * kernel.shape[1], self.filters]),
                self.padding_data,
                context_length=self.kernel_size,
                context_start=self.context_start or 0,
                context_stride=self.strides,
                dilation=self.dilation_rate,
                padding=self.padding if self.context_start is None else None,
            )
        outputs = self._activate(outputs, training)
        if self._window.keeps_lengths:
            return steps.restore(outputs.flat_values)
        if not steps.padded:
            return outputs
        places = self._output_mask(inputs, mask)
        return as_padded(Packing(places).unpack(outputs.flat_values), places)

    def _output_mask(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """Where the real outputs of a padded batch lie, when its rows shrink."""
        rows, steps = checks.padded_size("inputs", inputs)
        real = tf.ones([rows, steps], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        lengths = self._window.output_length(tf.reduce_sum(tf.cast(real, tf.int32), 1))
        places = tf.range(self._window.output_length(steps)) < lengths[:, None]
        known = None if inputs.shape[1] is None else self._window.output_length(inputs.shape[1])
        return tf.ensure_shape(places, [inputs.shape[0], known])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None or self._window.keeps_lengths:
            return mask
        if comes_later(inputs) or isinstance(inputs, tf.RaggedTensor):
            return None
        return self._output_mask(inputs, mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        *outer, steps, _ = input_shape
        steps = None if steps is None else self._window.output_length(steps)
        return (*outer, steps, *self._activated(self._outputs).shape[1:])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "filters": self.filters,
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "padding": self.padding,
            "dilation_rate": self.dilation_rate,
            "context_start": self.context_start,
            "padding_trainable": self.padding_trainable,
        }


def _single(value: Any) -> Any:
    """Conv1D also takes, and reports, its sizes as tuples of one."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value
