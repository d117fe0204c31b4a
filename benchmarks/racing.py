"""Timing layers against each other, on a stream of batches."""

import ctypes
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from one_request import megabytes, peak_of
from timing import seconds

# From a batch's number to a function that runs on that batch.
Stream = Callable[[int], Callable[[], Any]]
ROUNDS, LONGEST = 11, 1.0  # a contender stops early once its calls have taken this many seconds


class Result(NamedTuple):
    first: float  # seconds, with tracing and compiling
    warm: float  # the median, in seconds


def step_of(layer: keras.Layer, training: bool, like: Any) -> Callable[..., Any]:
    """A function of inputs `like` these, with any lengths. Training gives every gradient too."""

    def step(inputs: Any) -> Any:
        x = keras.tree.flatten(inputs)[0]
        x = getattr(x, "flat_values", x)
        with tf.GradientTape(watch_accessed_variables=training) as tape:
            tape.watch([x] if training else [])
            y = layer(inputs, training=training)
            y = getattr(y, "flat_values", y)
        sources = [x, *(weight.value for weight in layer.trainable_weights)]
        # The output stands in for its own gradient, which then costs neither side anything.
        return (y, *map(tf.convert_to_tensor, tape.gradient(y, sources, y))) if training else y

    def spec(x: Any) -> tf.TypeSpec:
        shape = [None, None, *x.shape[2:]]
        ragged = isinstance(x, tf.RaggedTensor)
        return tf.RaggedTensorSpec(shape, x.dtype, 1) if ragged else tf.TensorSpec(shape, x.dtype)

    return tf.function(step, [keras.tree.map_structure(spec, like)], autograph=False)


def stream_of(layer: keras.Layer, training: bool, inputs: Callable[[int], Any]) -> Stream:
    step = step_of(layer, training, inputs(0))

    def prepare(batch: int) -> Callable[[], Any]:
        given = inputs(batch)
        return lambda: step(given)

    return prepare


def race(streams: dict[str, Stream]) -> dict[str, Result]:
    """The contenders take turns, and each turn has a new batch."""
    times: dict[str, list[float]] = {name: [] for name in streams}
    for batch in range(2 + ROUNDS):
        for name, stream in streams.items():
            if sum(times[name][1:]) < LONGEST:
                times[name].append(seconds(stream(batch)))
                time.sleep(0.02 * (name == "PyTorch"))  # its threads spin for a while
    return {name: Result(t[0], float(np.median(t[2:] or t[1:]))) for name, t in times.items()}


def peak_megabytes(run: Callable[[], Any]) -> float:
    """The most resident memory that a call adds, on Linux. Call `free_at_once` first."""
    run()
    before = megabytes("VmRSS")
    return peak_of(run) - before


def free_at_once() -> None:
    """Make glibc give freed tensors back to the system. That changes the times."""
    ctypes.CDLL(None).mallopt(-3, 16384)  # M_MMAP_THRESHOLD
