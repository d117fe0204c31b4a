"""Noticing that a layer reads the padding, by running a copy on a row with and without any.

Keras loses masks inside models in too many ways to tell from their layers. The layer itself is
never run here: a call would clear its losses, and could change any state.
"""

import concurrent.futures
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops._keras.arguments import Arguments
from tfops._keras.quirks.masks import pass_masks_on, with_mask
from tfops._keras.quirks.sublayers import walk

LENGTHS, PADDED = (4, 1), 8  # one step shows a maximum that takes the padding
# Gives the shape in which the layer gets an argument, with `None` for the rows and any steps.
ShapeOf = Callable[[Any], tuple[int | None, ...]]


def warn_if_padding_is_read(layer: keras.Layer, given: Arguments, shape_of: ShapeOf) -> None:
    # A new thread is eager, and outside the caller's tapes, scopes and `training`.
    with warnings.catch_warnings(action="ignore"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        trial = pool.submit(_reads_padding, layer, given, shape_of)
    # A layer that can't be copied from its config, or wants other lengths or values, shows nothing.
    if not trial.exception() and trial.result():
        warnings.warn(
            f"The padding changes the results of `{layer.name}`, so a row's depend on the longest "
            "row of its batch. Something in it ignores the mask or drops it, as a residual "
            "connection does. Give each layer that needs padding an OnPadded of its own.",
            stacklevel=2,
        )


def _reads_padding(layer: keras.Layer, given: Arguments, shape_of: ShapeOf) -> bool:
    classes = {type(x).__name__: type(x) for _, x in walk(layer)}
    copy = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(layer), classes
    )
    pass_masks_on(copy)
    run = functools.partial(_run, given.for_inference_on(copy), shape_of)
    run(PADDED, PADDED)  # builds it
    for weight in copy.trainable_weights:  # a bias of zero would hide the padding
        weight.assign_add(tf.cast(0.1 * _pattern(weight.shape), weight.dtype))
    for real in LENGTHS:
        alone = run(real, real)
        if any(map(_differ, alone, run(real, PADDED))):
            return not any(map(_differ, alone, run(real, real)))  # or else it is random
    return False


def _pattern(shape: Any) -> np.ndarray:
    return np.sin(np.arange(math.prod(shape)).reshape(shape) + 1.0)


def _run(given: Arguments, shape_of: ShapeOf, real: int, length: int) -> list[np.ndarray]:
    mask = tf.sequence_mask([real], length)

    def has_steps(x: Any) -> bool:
        return hasattr(x, "shape") and shape_of(x)[1:2] == (None,)

    def sample(x: Any) -> tf.Tensor:
        shape: Any = (1, real, *shape_of(x)[2:]) if has_steps(x) else (1, *shape_of(x)[1:])
        values = _pattern(shape) if tf.as_dtype(x.dtype).is_floating else np.ones(shape)
        if not has_steps(x):
            return tf.cast(values, x.dtype)
        values = np.pad(values, [(0, 0), (0, length - real)] + [(0, 0)] * (len(shape) - 2))
        return with_mask(tf.cast(values, x.dtype), mask)

    outputs = given.call(sample, lambda x: mask if has_steps(x) else None)
    return [np.asarray(y) for y in keras.tree.flatten(outputs) if y.dtype != tf.string]


def _differ(short: np.ndarray, long: np.ndarray) -> bool:
    """By more than rounding, in the entries that both have."""
    a, b = (x[tuple(map(slice, short.shape))].astype(float) for x in (short, long))
    tolerance = 1e-2 if short.itemsize > 2 else 1e-1  # a GPU's float32 products have 10 bits
    return bool(np.abs(a - b).max(initial=0) > tolerance * np.abs(a).max(initial=0))
