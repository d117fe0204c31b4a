"""Transposed convolution over ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import GrowingLayer, is_pair, single
from tfops._keras.streaming_layer import StreamingLayer
from tfops.raw._conv.transpose import check_streams, growth_of, steps_back
from tfops.raw._windows import check_padding, check_window


@register
class SequenceConvTranspose(StreamingLayer, GrowingLayer):
    """`Conv1DTranspose` applied to each row alone, with the same weights.

    With `span = (kernel_size - 1) * dilation_rate + 1`, a row of `n` steps reaches
    `(n - 1) * strides + span` places: the full result. `padding` says which of them are kept. An
    empty row stays empty.

    Called on `[x, like]`, it gives each row the length of `like`'s, as a skip connection needs. A
    shorter length cuts the row's end. A longer one goes on, with the bias, as PyTorch's
    `output_size` does. The most is `strides - 1` more than `n * strides`, or than the length under
    `padding` if that is greater.

    Args:
        filters: The number of output features.
        kernel_size: The number of outputs that each input step reaches.
        strides: How many times longer each row becomes.
        padding: `"same"` and `"valid"` are Keras's. `"same"` keeps the middle `n * strides` places,
            and `"causal"` the first. An integer is PyTorch's, and drops that many at each end.
        output_padding: With an integer `padding`, how many more places to keep at the end. It must
            be below `strides` or `dilation_rate`.
        dilation_rate: The distance between the outputs that a step reaches.
        return_state: Whether to give `[outputs, state]`, for streaming. The state is dense,
            `[rows, (span - 1) // strides, features]`: each row's last inputs, oldest first. Pass it
            to the next call as `initial_state`. Both need `padding="causal"`.
        activation, use_bias, and the initializers, regularizers and constraints: As for `Conv1D`.

    Shapes:
        Ragged, nested or padded `[rows, steps, features]` gives `[rows, new steps, filters]`.
        With `like`, the result has its form, steps and mask. The kernel is
        `[kernel_size, filters, features]`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([7, 8]), [5, 0, 2])
    >>> down = tfops.layers.SequenceConv(16, 3, strides=2)(x)
    >>> tfops.layers.SequenceConvTranspose(8, 3, 2)([down, x]).row_lengths().numpy()
    array([5, 0, 2])
    """

    _arguments = (
        *("filters", "kernel_size", "strides", "padding", "output_padding", "dilation_rate"),
        *("return_state", "use_bias"),
    )
    _output_axes = (1,)

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        strides: int = 1,
        *,
        padding: str | int = "same",
        output_padding: int | None = 0,
        dilation_rate: int = 1,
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
        self.strides, self.padding = window.stride, check_padding(single(padding))
        more = 0 if output_padding is None else single(output_padding)  # None is Keras's default
        self.output_padding = checks.integer("output_padding", more, 0)
        self._window = growth_of(window, self.padding, self.output_padding)
        self._keep_state(return_state, steps_back(window))

    def _check_streams(self) -> None:
        check_streams(self.padding)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        features = self._features(input_shape[0] if is_pair(input_shape) else input_shape)
        shape = (self.kernel_size, self.filters, features)
        self._add_kernel_and_bias(shape, self.kernel_initializer)

    def _grow(self, x: tf.RaggedTensor, like: tf.RaggedTensor | None, **state: Any) -> Any:
        self._features(x.shape, self.kernel.shape[2])
        return raw.sequence_conv_transpose(
            x,
            self.kernel,
            like,
            strides=self.strides,
            dilation=self.dilation_rate,
            padding=self.padding,
            output_padding=self.output_padding,
            **state,
        )

    def _output_rows(self, input_shape: Any) -> Shape:
        return GrowingLayer.compute_output_shape(self, input_shape)[:-1]
