"""Convolution and then pooling over ragged or masked sequences, as one layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._keras.base import register
from tfops._keras.filter_layer import ConvLayer
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import RowLayer
from tfops.raw._sequence_pool import POOL_TYPES


@register
class SequenceConvPool(RowLayer, ConvLayer):
    """`SequenceConv` and then `SequencePool`: PaddlePaddle's `sequence_conv_pool`.

    It gives the values and gradients of the two layers, and has the convolution's weights. After
    max pooling nearly all of the gradient is zero. On a CPU, and on rows of about 150 steps
    or more, this layer's backward pass skips those zeros.

    Args:
        pool_type, pad_value: As for `SequencePool`.
        activity_regularizer: Applies to this layer's output, which is the pooled result.
        filters, kernel_size and the rest: As for `SequenceConv`.

    Shapes:
        Ragged or padded `[rows, steps, features]` gives `[rows, filters]`. Nested ragged rows lose
        their innermost level.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([7, 8]), [5, 0, 2])
    >>> tfops.layers.SequenceConvPool(16, 3, activation="relu")(x).shape
    TensorShape([3, 16])
    """

    _arguments = (*ConvLayer._arguments, "pool_type", "pad_value")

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
        pool_type: str = "max",
        pad_value: float = 0.0,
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
        self.pool_type = checks.choice("pool_type", pool_type, POOL_TYPES)
        self.pad_value = checks.number("pad_value", pad_value)

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        return raw.sequence_conv_pool(
            rows,
            bias=self.bias,
            activation=self.activation,
            pool_type=self.pool_type,
            pad_value=self.pad_value,
            **self._convolution(rows.dtype),
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-2], *self._activated(self._outputs).shape[1:])
