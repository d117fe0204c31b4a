"""Resident memory while 20 models are trained and discarded. Linux only."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gc
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from timing import header, row

import tfops


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def train() -> None:
    """The embedding takes 51 MB, and Adam twice that."""
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=True),
            keras.layers.Embedding(100_000, 128),
            tfops.layers.SequenceConv(128, 3),
            tfops.layers.SequencePool(),
        ]
    )
    model.compile("adam", "mse")
    model.fit(tf.ragged.range([5, 9]), np.zeros((2, 128)), verbose=0)


if __name__ == "__main__":
    readings = []
    for _ in range(20):
        train()
        keras.utils.clear_session()
        gc.collect()
        readings.append(resident_megabytes())
    header("After 1 model, MB", "After 10, MB", "After 20, MB")
    row(readings[0], readings[9], readings[19])
