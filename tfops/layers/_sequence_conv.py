"""Convolution over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.filter_layer import ConvLayer
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import WindowLayer
from tfops._keras.streaming_layer import StreamingLayer
from tfops.raw._conv.conv import check_streams


@register
class SequenceConv(StreamingLayer, ConvLayer, WindowLayer):
    """`Conv1D` applied to each row alone, with the same kernel.

    Args:
        filters: The number of output features.
        kernel_size: The number of steps in a window.
        strides: The distance between windows.
        padding: `"same"`, `"causal"` or `"valid"`, under which a row shorter than the window
            becomes empty. An integer is PyTorch's: `"valid"`, after that many zeros at each end. An
            empty row stays empty.
        dilation_rate: The distance between the steps of a window.
        groups: The number of groups to split the features and the filters into, as in `Conv1D`.
            With one group for each feature, the convolution is depthwise.
        context_start: The offset of a window's first step, in place of `padding`. PaddlePaddle's
            layer uses `-(kernel_size // 2)`.
        padding_trainable: Whether to read a third weight, `padding_data`, outside each row in
            place of zeros.
        return_state: Whether to give `[outputs, state]`, for streaming. The state is dense,
            `[rows, steps, features]`: each row's last inputs, oldest first, as far as the window
            reaches back. Pass it to the next call as `initial_state`, where each length must be a
            multiple of `strides`. With `span = (kernel_size - 1) * dilation_rate + 1`, a state
            needs `padding="causal"`, and then has `span - 1` steps, or
            `context_start=strides - span`, and then has `span - strides`.
        activation, use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Ragged `[rows, (steps), features]` gives ragged `[rows, (new steps), filters]`, and rows may
        be nested. Padded input gives padded output and a mask. Real steps stay in their places,
        unless the lengths change, when they move to the front. The kernel is
        `[kernel_size, features / groups, filters]`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([7, 8]), [5, 0, 2])
    >>> y = tfops.layers.SequenceConv(16, 3, strides=2, activation="relu")(x)
    >>> y.shape, y.row_lengths().numpy()
    (TensorShape([3, None, 16]), array([3, 0, 1]))
    """

    _arguments = (*ConvLayer._arguments, "return_state")

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        strides: int = 1,
        padding: str | int = "same",
        dilation_rate: int = 1,
        groups: int = 1,
        context_start: int | None = None,
        padding_trainable: bool = False,
        return_state: bool = False,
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
        self._keep_state(return_state, self._window.up)

    def _checks_values(self, inputs: Any, **options: Any) -> bool:
        return self.strides > 1 and options.get("initial_state") is not None

    def _check_streams(self) -> None:
        check_streams(self._window, self.padding if self.context_start is None else None)

    def _compute(self, rows: tf.RaggedTensor, **state: Any) -> Any:
        return raw.sequence_conv(rows, **self._convolution(rows.dtype), **state)

    def _output_rows(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-2], self._output_steps(input_shape[-2]))
