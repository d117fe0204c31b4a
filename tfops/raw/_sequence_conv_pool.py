"""Convolution and then pooling over the rows of a ragged batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.tracing import no_autograph
from tfops._ops.bias import activated
from tfops._ops.conv import convolve
from tfops.raw._sequence_conv import check_convolution
from tfops.raw._sequence_pool import sequence_pool


@no_autograph
def sequence_conv_pool(
    x: tf.RaggedTensor,
    filter: Any,
    padding_data: Any = None,
    *,
    bias: Any = None,
    activation: Callable[[tf.Tensor], tf.Tensor] | None = None,
    pool_type: str = "max",
    pad_value: float = 0.0,
    context_length: int = 3,
    context_start: int = 0,
    context_stride: int = 1,
    dilation: int = 1,
    padding: str | None = None,
    groups: int = 1,
) -> tf.RaggedTensor | tf.Tensor:
    """`sequence_conv`, a bias, an activation and `sequence_pool`, with a faster backward pass.

    After max pooling nearly all of the gradient is zero. On a CPU, and on rows of about 150
    steps or more, the backward pass skips those zeros.

    Args:
        bias: `[filters]`, or None.
        activation: A function of the values `[any, filters]`, or None.
        pool_type, pad_value: As for `sequence_pool`.
        x, filter and the rest: As for `sequence_conv`.

    Returns:
        `[rows, filters]`. Nested rows lose their innermost level.

    >>> x = tf.ragged.constant([[[1.0], [2.0], [3.0]], [[4.0]]], ragged_rank=1)
    >>> tfops.raw.sequence_conv_pool(x, tf.ones([3, 1]), context_start=-1).numpy().tolist()
    [[6.0], [4.0]]
    """
    sizes = (context_length, context_start, context_stride, dilation, padding, groups)
    x, weights, window = check_convolution(x, filter, padding_data, *sizes)
    if not (activation is None or callable(activation)):
        raise TypeError(
            f"`activation` must be a function or None. Received: activation={activation!r}"
        )
    if bias is not None:
        bias = checks.weights("bias", bias, x.dtype)
        if bias.shape != weights[0].shape[1:]:
            raise ValueError(
                f"`bias` must have shape [filters], here [{weights[0].shape[1]}]. "
                f"Received: shape {bias.shape}"
            )
    outputs = convolve(x, *weights, window=window, mostly_zero_gradient=pool_type == "max")
    return sequence_pool(activated(outputs, bias, activation), pool_type, pad_value=pad_value)
