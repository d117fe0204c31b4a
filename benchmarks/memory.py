"""Resident memory while 20 models are trained and discarded. Linux only."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gc
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import release
import tensorflow as tf
from timing import header, row

import tfops


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def train(package: Any) -> None:
    """The embedding takes 51 MB, and Adam twice that."""
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=True),
            keras.layers.Embedding(100_000, 128),
            package.layers.SequenceConv(128, 3),
            package.layers.SequencePool(),
        ]
    )
    model.compile("adam", "mse")
    model.fit(tf.ragged.range([5, 9]), np.zeros((2, 128)), verbose=0)


if __name__ == "__main__" and len(sys.argv) == 1:
    header("Version", "After 1 model, MB", "After 10, MB", "After 20, MB")
    for version in ("tfops", "0.1.0"):  # each in a process of its own
        subprocess.run([sys.executable, __file__, version], check=True)
elif __name__ == "__main__":
    readings = []
    for _ in range(20):
        train(tfops if sys.argv[1] == "tfops" else release.load())
        keras.utils.clear_session()
        gc.collect()
        readings.append(resident_megabytes())
    row(sys.argv[1], readings[0], readings[9], readings[19])
