"""Adding a bias to every step, with a gradient that is summed in full precision."""

from collections.abc import Callable

import tensorflow as tf

from tfops._core.op import Op
from tfops._core.sums import total
from tfops._core.tracing import one_call


def activated(
    rows: tf.RaggedTensor,
    bias: tf.Tensor | None,
    activation: Callable[[tf.Tensor], tf.Tensor] | None,
) -> tf.RaggedTensor:
    values = rows.flat_values if bias is None else add_bias(rows.flat_values, bias)
    return rows.with_flat_values(values if activation is None else activation(values))


@one_call(1, 0)
def add_bias(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return Op(_forward, lambda g, x, bias: [g, tf.cast(total(g), bias.dtype)])(x, bias)


def _forward(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    # A sum would be fused with the product before it into a oneDNN op, which takes a millisecond or
    # more to set up for each new number of steps.
    return x - bias * -1
