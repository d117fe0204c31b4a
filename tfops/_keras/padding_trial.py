"""Noticing that a layer reads the padding, by running it on one row with and without any.

Keras loses masks inside models in too many ways to tell from their layers.
"""

import concurrent.futures
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops._keras.arguments import Arguments
from tfops._keras.quirks.masks import with_mask

REAL, PADDED = 4, 8
# Gives the shape in which the layer gets an argument, with `None` for the rows and any steps.
ShapeOf = Callable[[Any], tuple[int | None, ...]]


def warn_if_padding_is_read(layer: keras.Layer, given: Arguments, shape_of: ShapeOf) -> None:
    # A new thread is eager, and outside the caller's tapes, scopes and `training`.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        trials = [pool.submit(_trial, given, shape_of, n) for n in (REAL, PADDED)]
    if any(trial.exception() for trial in trials):
        return  # the layer wants other lengths or values, so this shows nothing
    if any(map(_differ, *(trial.result() for trial in trials))):
        warnings.warn(
            f"The padding changes the results of `{layer.name}`, so a row's depend on the longest "
            "row of its batch. Something in it ignores the mask or drops it, as a residual "
            "connection does. Give each layer that needs padding an OnPadded of its own.",
            stacklevel=2,
        )


def _trial(given: Arguments, shape_of: ShapeOf, length: int) -> list[np.ndarray]:
    mask = tf.sequence_mask([REAL], length)

    def has_steps(x: Any) -> bool:
        return hasattr(x, "shape") and shape_of(x)[1:2] == (None,)

    def sample(x: Any) -> tf.Tensor:
        shape: Any = (1, REAL, *shape_of(x)[2:]) if has_steps(x) else (1, *shape_of(x)[1:])
        values = np.sin(np.arange(math.prod(shape)).reshape(shape) + 1.0)
        values = values if tf.as_dtype(x.dtype).is_floating else np.ones(shape)
        if not has_steps(x):
            return tf.cast(values, x.dtype)
        values = np.pad(values, [(0, 0), (0, length - REAL)] + [(0, 0)] * (len(shape) - 2))
        return with_mask(tf.cast(values, x.dtype), mask)

    with keras.StatelessScope():
        outputs = given.call(sample, lambda x: mask if has_steps(x) else None, training=False)
    return [np.asarray(y) for y in keras.tree.flatten(outputs) if y.dtype != tf.string]


def _differ(short: np.ndarray, long: np.ndarray) -> bool:
    """By more than rounding, in the entries that both have."""
    a, b = (x[tuple(map(slice, short.shape))].astype(float) for x in (short, long))
    tolerance = 1e-2 if short.itemsize > 2 else 1e-1  # a GPU's float32 products have 10 bits
    return bool(np.abs(a - b).max(initial=0) > tolerance * np.abs(a).max(initial=0))
