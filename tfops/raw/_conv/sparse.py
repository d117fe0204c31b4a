"""A backward pass that skips the zeros of the outputs' gradient, as after max pooling.

It counts them as it runs, so it needs no knowledge of the activation, of ties or of the pool. The
entries that aren't zero make a sparse matrix `[steps, size * filters]`: what each step receives
through each tap. Both gradients are products with that matrix.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import widened
from tfops._core.op import Op
from tfops.raw._conv import products
from tfops.raw._conv.gathered import BY_STEPS
from tfops.raw._windows import Reads, Window, reads_of_outputs


def sparse_cost(features: int) -> int:
    """How many times more an entry costs in a sparse product than in a dense one, as measured."""
    return 128 + 2048 // features


def skipping_zeros(dense: Op) -> Op:
    """`dense` is the design for the forward pass, and for a gradient with too few zeros."""
    return Op(dense.forward, functools.partial(_backward, dense))


def _backward(
    dense: Op, g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, *layout: Any, **options: Any
) -> Any:
    layout = tuple(map(tf.identity, layout))  # copies it into the backward pass's graph
    return design(dense)(g, x, filter, layout=layout, **options)


def design(dense: Op) -> Callable[..., Any]:
    """The backward pass, as an op, since a second derivative needs the entries that are zero too.

    A SavedModel doesn't keep that op's gradient, so there a second derivative raises an error.
    """
    if not mode.current().allows_branches:  # an accumulator follows the gradient
        return lambda *inputs, layout, **options: dense.backward(*inputs, *layout, **options)
    return Op(functools.partial(_gradients, dense), functools.partial(_second_order, dense))


def _gradients(
    dense: Op, g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor, *layout: tf.Tensor, window: Window
) -> list[tf.Tensor]:
    splits, cost, outputs = layout[0], sparse_cost(x.shape[1]), tf.shape(g)[0]
    # Each row has a maximum for each filter, so a batch of short rows can't have enough zeros. For
    # such a batch, look at none of `g`. That takes no time, and leaves `few` false.
    long = outputs // cost >= tf.maximum(tf.size(splits) - 1, 1)
    nonzero = tf.not_equal(g[: tf.where(long, outputs, 0)], 0)
    few = tf.math.count_nonzero(nonzero) * cost < tf.size(nonzero, tf.int64)

    def shaped(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Restore the shapes, since `tape.jacobian` runs the branch not taken on no data."""
        return [tf.reshape(d, tf.shape(y)) for d, y in zip(gradients, (x, filter), strict=True)]

    return tf.cond(
        few,
        lambda: shaped(_sparse(tf.where(nonzero), g, x, filter, splits, window)),
        lambda: shaped(dense.backward(g, x, filter, *layout, window=window)),
    )


def _sparse(
    places: tf.Tensor,
    g: tf.Tensor,
    x: tf.Tensor,
    filter: tf.Tensor,
    splits: tf.Tensor,
    window: Window,
) -> list[tf.Tensor]:
    size, features, filters = filter.shape
    total, (output, column) = tf.shape(x)[0], tf.unstack(tf.cast(places, tf.int32), 2, axis=1)
    reads = Reads(*(tf.gather(y, output) for y in reads_of_outputs(splits, total, window)))
    steps = reads.indices(reads.steps(np.arange(size) * window.dilation), total)
    tap, entry = tf.unstack(tf.where(steps < total), 2, axis=1)
    step = tf.gather_nd(steps, tf.stack([tap, entry], 1))
    columns = tap * filters + tf.cast(tf.gather(column, entry), tf.int64)
    received = tf.SparseTensor(
        tf.stack([tf.cast(step, tf.int64), columns], 1),
        tf.gather(widened(tf.gather_nd(g, places)), entry),
        tf.cast([total, size * filters], tf.int64),
    )
    back = tf.reshape(products.transposed(widened(filter), 1), [-1, features])
    d_x = tf.sparse.sparse_dense_matmul(received, back)
    d_back = tf.sparse.sparse_dense_matmul(received, widened(x), adjoint_a=True)
    d_filter = products.transposed(tf.reshape(d_back, [size, filters, features]), 1)
    return [tf.cast(d_x, x.dtype), tf.cast(d_filter, x.dtype)]


def _second_order(
    dense: Op,
    u_x: tf.Tensor,
    u_filter: tf.Tensor,
    g: tf.Tensor,
    x: tf.Tensor,
    filter: tf.Tensor,
    *layout: tf.Tensor,
    window: Window,
) -> list[tf.Tensor]:
    """`u_x` and `u_filter` are the gradients of the two gradients. Each of those is bilinear."""
    terms = [
        BY_STEPS.forward(*pair, layout[0], window=window) for pair in ((u_x, filter), (x, u_filter))
    ]
    return [tf.add_n(terms), *dense.backward(g, u_x, u_filter, *layout, window=window)]
