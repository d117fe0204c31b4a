"""Two models of `models.py` on padded batches with a mask, compiled whole by XLA and not.

The rival is Keras alone, with no mask, compiled or not as is faster.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from typing import Any

import models
import numpy as np
from racing import Stream, race
from timing import header, row


class Masked(models.Ragged):
    ragged, masked = False, True


def training(name: str, parts: Any, jit_compile: bool) -> Stream:
    body, _, rows, mean = models.MODELS[name]
    model = models.build(body, parts)
    model.jit_compile = jit_compile
    if model.jit_compile != jit_compile:
        raise RuntimeError(f"Keras won't compile the model {name!r}")

    def prepare(batch: int) -> Any:
        """One padded shape, with a new mask each time."""
        rng, width = np.random.default_rng(batch), round(mean * models.PADDING)
        real = np.arange(width) < rng.integers(2 * mean - width, width + 1, (rows, 1))
        ids = rng.integers(1, models.WORDS, real.shape, "int32") * real
        labels = rng.integers(0, models.CLASSES, rows)
        return lambda: model.train_on_batch(ids, labels)

    return prepare


def table() -> None:
    columns = ["Compiled over uncompiled", "Over Keras's faster way", "First step over Keras's"]
    header("Masked model", "Compiled step, ms", *columns)
    for name in ("Text CNN", "Dilated residual network"):
        sides = [(x, jit) for x in (Masked, models.Bucketed) for jit in (True, False)]
        streams = {str(i): training(name, x(), jit) for i, (x, jit) in enumerate(sides)}
        ours, plain, theirs, their_plain = race(streams).values()
        ratios = [ours.warm / x for x in (plain.warm, min(theirs.warm, their_plain.warm))]
        row(name, 1e3 * ours.warm, *ratios, ours.first / theirs.first)


if __name__ == "__main__":
    table()
