"""Convolution over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.conv_layer import ConvLayer
from tfops._keras.shapes import Shape
from tfops._keras.window_layer import WindowLayer


@register
class SequenceConv(ConvLayer, WindowLayer):
    """`Conv1D` applied to each row alone, with the same kernel.

    Args:
        filters: The number of output features.
        kernel_size: The number of steps in a window.
        strides: The distance between windows.
        padding: `"same"`, `"causal"` or `"valid"`, under which a row shorter than the window
            becomes empty.
        dilation_rate: The distance between the steps of a window.
        groups: Into how many runs the features and the filters are cut. Each run of filters reads
            its own run of features, so as many groups as features is depthwise.
        context_start: The offset of a window's first step, in place of `padding`. PaddlePaddle's
            layer uses `-(kernel_size // 2)`.
        padding_trainable: Whether to read a third weight, `padding_data`, outside each row in
            place of zeros.
        activation, use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Ragged `[rows, (steps), features]` gives ragged `[rows, (new steps), filters]`, and rows may
        be nested. Padded input gives padded output and a mask. Real steps stay in their places,
        unless the rows shrink, when they move to the front. The kernel is
        `[kernel_size, features / groups, filters]`.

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
        groups: int = 1,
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
            filters,
            kernel_size,
            strides=strides,
            padding=padding,
            dilation_rate=dilation_rate,
            groups=groups,
            context_start=context_start,
            padding_trainable=padding_trainable,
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

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return self._activate(raw.sequence_conv(rows, **self._convolution(rows.dtype)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        *outer, steps, _ = input_shape
        return (*outer, self._output_steps(steps), *self._activated(self._outputs).shape[1:])
