"""What a piece of a stream costs as the history grows, and picking steps beside `tf.gather`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import runpy
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from racing import race, stream_of
from timing import header, row, seconds
from workloads import normal

import tfops
from tfops import layers

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/speech.py"))
ROWS, FEATURES, PIECES = 8, 64, 3000


def pieces() -> None:
    with tempfile.TemporaryDirectory() as path:
        tfops.export_saved_model(EXAMPLE["streaming"](FEATURES), path)
        loaded = tf.saved_model.load(path)
    serve, rng, times = loaded.signatures["serving_default"], np.random.default_rng(0), []
    states = {f"state_{i}": tf.zeros([ROWS, 2 * d, FEATURES]) for i, d in enumerate((1, 2, 4))}

    def feed(**piece: tf.Tensor) -> None:
        found = serve(**piece, **states)
        states.update({name: found[f"new_{name}"] for name in states})

    for _ in range(PIECES):
        splits = tf.constant(np.cumsum([0, *rng.integers(0, 20, ROWS)]))
        values = tf.constant(normal(int(splits[-1]), FEATURES))
        times.append(seconds(feed, frames_values=values, frames_row_splits=splits))
    first, last = np.median(times[20:220]), np.median(times[-200:])
    header("An early piece, ms", f"Piece {PIECES} over that")
    row(1e3 * first, last / first)


class Words(keras.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.nest, self.pool = layers.SequenceNest(), layers.SequencePool("mean")

    def build(self, input_shape: object) -> None:
        pass

    def call(self, inputs: list[tf.RaggedTensor]) -> tf.RaggedTensor:
        return self.pool(self.nest(inputs))


def picking() -> None:
    """The rivals work on dense rows: a batched gather, and a reshape into words of two pieces."""
    header("In training", "Steps", "Ours, ms", "Over Keras")
    for rows in (40, 400):
        x, steps = tf.constant(normal(rows, 200, 128)), np.tile(np.arange(200), (rows, 1))
        picks = np.random.default_rng(0).permuted(steps, axis=1)
        cases = {
            "SequenceGather": (
                layers.SequenceGather(),
                keras.layers.Lambda(lambda x: tf.gather(*x, batch_dims=1)),
                picks,
            ),
            "SequenceNest and a mean": (
                Words(),
                keras.layers.Lambda(lambda x: keras.ops.average_pool(x[0], 2)),
                steps // 2,
            ),
        }
        for name, (ours, theirs, ids) in cases.items():
            dense = [x, tf.constant(ids, "int32")]
            ragged = [
                tf.RaggedTensor.from_row_lengths(tf.reshape(y, [-1, *y.shape[2:]]), [200] * rows)
                for y in dense
            ]
            ragged = [y.with_row_splits_dtype("int64") for y in ragged]
            sides = {"ours": (ours, ragged), "theirs": (theirs, dense)}
            found = race({k: stream_of(f, True, lambda _, y=y: y) for k, (f, y) in sides.items()})
            row(
                name,
                rows * 200,
                1e3 * found["ours"].warm,
                found["ours"].warm / found["theirs"].warm,
            )


if __name__ == "__main__":
    pieces()
    picking()
