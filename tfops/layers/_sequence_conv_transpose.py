"""Transposed convolution over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.filter_layer import FilterLayer
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import GrowingLayer, is_pair, single
from tfops.raw._windows import check_window


@register
class SequenceConvTranspose(FilterLayer, GrowingLayer):
    """`Conv1DTranspose(padding="same")` applied to each row alone, with the same weights.

    Called on `[x, like]`, it cuts each row at its end to the length of `like`'s, as a skip
    connection needs. That length, divided by `strides` and rounded up, must be the length in `x`.

    Args:
        filters: The number of output features.
        kernel_size: The number of outputs that each input step reaches.
        strides: How many times longer each row becomes.
        dilation_rate: The distance between those outputs.
        activation, use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Ragged, nested or padded `[rows, steps, features]` gives `[rows, steps * strides, filters]`.
        With `like`, the result has its form, steps and mask. The kernel is
        `[kernel_size, filters, features]`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([7, 8]), [5, 0, 2])
    >>> down = tfops.layers.SequenceConv(16, 3, strides=2)(x)
    >>> tfops.layers.SequenceConvTranspose(8, 3, 2)([down, x]).row_lengths().numpy()
    array([5, 0, 2])
    """

    _arguments = ("filters", "kernel_size", "strides", "dilation_rate", "use_bias")
    _output_axes = (1,)

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        strides: int = 1,
        *,
        dilation_rate: int = 1,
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
        sizes = map(single, (kernel_size, strides, dilation_rate))
        window = check_window(("kernel_size", "strides", "dilation_rate"), *sizes)
        self.kernel_size, self.dilation_rate = window.size, window.dilation
        self.strides = self._factor = window.stride

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        features = self._features(input_shape[0] if is_pair(input_shape) else input_shape)
        shape = (self.kernel_size, self.filters, features)
        self._add_kernel_and_bias(shape, self.kernel_initializer)

    def _grow(self, x: tf.RaggedTensor, like: tf.RaggedTensor | None) -> tf.RaggedTensor:
        self._features(x.shape, self.kernel.shape[2])
        y = raw.sequence_conv_transpose(
            x, self.kernel, like, strides=self.strides, dilation=self.dilation_rate
        )
        return self._activate(y)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        outer = super().compute_output_shape(input_shape)[:-1]
        return (*outer, *self._activated(self._outputs).shape[1:])
