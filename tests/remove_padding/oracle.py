"""The copy against the original's own layers, on each row alone."""

import warnings

import keras
import numpy as np
import tensorflow as tf

import tfops
from tests.helpers import assert_close, normal
from tfops._keras.private import replay


def ported(model, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "In `.*`, these layers read padding")
        return tfops.remove_padding(model, **options)


def randomised(model):
    for i, weight in enumerate(model.weights):
        if keras.backend.is_float_dtype(weight.dtype):
            noise = 0.3 * normal(*weight.shape, seed=i)
            weight.assign(weight + (abs(noise) if "variance" in weight.name else noise))
    return model


def batch_for(copy, lengths):
    def values(x, i):
        shape = (sum(lengths), *x.shape[2:]) if x.ragged else (len(lengths), *x.shape[1:])
        found = normal(*shape, seed=i)
        found = found if "float" in x.dtype else np.minimum(1 + 2 * abs(found), 5).astype(x.dtype)
        return tf.RaggedTensor.from_row_lengths(found, lengths) if x.ragged else tf.constant(found)

    return [values(x, i) for i, x in enumerate(copy.inputs)]


def alone(model, batch, row):
    """By layers, since a model refuses any length but the one that it was declared with."""

    def step(call, value_of):
        args, kwargs = call.filled(value_of)
        return keras.tree.flatten(call.operation(*args, **kwargs))

    return replay(model, [x[row][None] for x in batch], step)


def score(outputs):
    return sum(tf.reduce_sum(tf.sin(getattr(y, "flat_values", y) + 1.0)) for y in outputs)


def flattened(gradients):
    """A copy may hold its weights in another order and shape."""
    return np.sort(np.concatenate([[], *(np.ravel(tf.convert_to_tensor(g)) for g in gradients)]))


def assert_same_on_each_row(model, lengths=(9, 14, 11), **options):
    copy = ported(randomised(model), **options)
    batch = batch_for(copy, list(lengths))
    with tf.GradientTape(persistent=True) as tape:
        found = keras.tree.flatten(copy(keras.tree.pack_sequence_as(copy.input, batch)))
        expected = [alone(model, batch, row) for row in range(len(lengths))]
        scores = score(found), score(keras.tree.flatten(expected))
    for row, outputs in enumerate(expected):
        for y, wanted in zip(found, outputs, strict=True):
            assert_close(y[row], wanted[0], 1e-4)
    gradients = [
        flattened(tape.gradient(total, x.trainable_weights, unconnected_gradients="zero"))
        for total, x in zip(scores, (copy, model), strict=True)
    ]
    size = np.abs(gradients[1]).max(initial=1)
    assert_close(gradients[0] / size, gradients[1] / size, 1e-4)
    assert not {*map(id, copy.weights)} & {*map(id, model.weights)}
    return copy
