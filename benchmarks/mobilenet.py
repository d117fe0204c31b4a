"""Spectral norm on the 53 kernels of MobileNetV2, beside the plain model, on 224x224 images."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import time

import keras
import numpy as np
from timing import header, row, seconds
from workloads import normal

import tfops


def compare(plain: keras.Model, model: keras.Model, method: str, *batch: np.ndarray) -> list[float]:
    """The model's time over the plain one's: in the first call, and once warm."""
    times = [[seconds(getattr(x, method), *batch) for x in (plain, model)] for _ in range(16)]
    return [float(ours / theirs) for theirs, ours in (times[0], np.median(times[1:], 0))]


def main() -> None:
    plain = keras.applications.MobileNetV2(weights=None)
    start = time.perf_counter()
    model = tfops.add_spectral_norm(plain)
    adding = time.perf_counter() - start
    for x in (plain, model):
        x.compile("sgd", "sparse_categorical_crossentropy")
    training = compare(plain, model, "train_on_batch", normal(8, 224, 224, 3), np.arange(8))
    inference = [compare(plain, model, "predict_on_batch", normal(n, 224, 224, 3)) for n in (1, 8)]
    header("Adding, s", "First training step", "Later steps", "Inference, 1 image", "8 images")
    row(adding, *training, inference[0][1], inference[1][1])


if __name__ == "__main__":
    main()
