"""Adding a bias to every step, with a gradient that is summed in full precision."""

from collections.abc import Callable

import tensorflow as tf

from tfops._core.op import Op
from tfops._core.spare_row import on_steps
from tfops._core.sums import total
from tfops._core.tracing import one_call


def activated(
    rows: tf.RaggedTensor,
    bias: tf.Tensor | None,
    activation: Callable[[tf.Tensor], tf.Tensor] | None,
) -> tf.RaggedTensor:
    if bias is not None:
        rows = rows.with_flat_values(add_bias(rows.flat_values, bias))
    return rows if activation is None else on_steps(activation, rows)


@one_call(1, 0)
def add_bias(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return Op(_forward, lambda g, x, bias: [g, tf.cast(total(g), bias.dtype)])(x, bias)


def _forward(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    # A sum would be fused with the product before it into a oneDNN op, which takes a millisecond or
    # more to set up for each new number of steps.
    return x - bias * -1
