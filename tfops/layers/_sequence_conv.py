"""Convolution over ragged or masked sequences, as a layer."""

from typing import Any

import keras

from tfops import raw
from tfops._core import mode
from tfops._keras.base import register
from tfops._keras.filter_layer import ConvLayer
from tfops._keras.private import masks_of
from tfops._keras.shapes import Shape, is_nested, is_ragged
from tfops._keras.step_layer import WindowLayer
from tfops.raw._conv.conv import check_streams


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
        groups: The number of groups to split the features and the filters into, as in `Conv1D`.
            With one group for each feature, the convolution is depthwise.
        context_start: The offset of a window's first step, in place of `padding`. PaddlePaddle's
            layer uses `-(kernel_size // 2)`.
        padding_trainable: Whether to read a third weight, `padding_data`, outside each row in
            place of zeros.
        return_state: Whether to give `[outputs, state]`, for streaming. The state is dense,
            `[rows, (kernel_size - 1) * dilation_rate, features]`: each row's last inputs, oldest
            first. Pass it to the next call as `initial_state`. Both need `padding="causal"` and a
            stride of 1.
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

    _arguments = (*ConvLayer._arguments, "return_state")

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
        self.return_state = bool(return_state)
        if return_state:
            check_streams(self.padding, self.strides)
            self._has_steps = (True, False)

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None, initial_state: Any = None
    ) -> Any:
        if initial_state is not None:  # beside a second tensor, Keras passes no mask
            [mask] = masks_of(inputs, [mask])
        with mode.for_layer(training):
            steps, _ = self._read(inputs, mask)
            options: Any = {"initial_state": initial_state, "return_state": self.return_state}
            with mode.with_room(steps.room):
                found = raw.sequence_conv(steps.rows, **self._convolution(inputs.dtype), **options)
                rows, state = found if self.return_state else (found, None)
                outputs = self._restore(self._activate(rows), steps)
            return [outputs, state] if self.return_state else outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return [mask, None] if self.return_state else super().compute_mask(inputs, mask)

    def compute_output_shape(self, input_shape: Shape) -> Any:
        *outer, steps, features = input_shape
        shape = (*outer, self._output_steps(steps), *self._activated(self._outputs).shape[1:])
        return [shape, (*outer, self._window.up, features)] if self.return_state else shape

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None, initial_state: Any = None
    ) -> Any:
        if initial_state is not None:
            check_streams(self.padding, self.strides)
        if not self.return_state:
            return super().compute_output_spec(inputs)
        shape, state = self.compute_output_shape(inputs.shape)
        return [
            keras.KerasTensor(shape, self._output_dtype(inputs), ragged=is_ragged(inputs)),
            keras.KerasTensor(state, inputs.dtype, ragged=is_nested(inputs)),
        ]
