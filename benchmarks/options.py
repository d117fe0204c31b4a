"""What an option costs: a layer's time with it, over its time in the nearest form without."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import argparse
import functools
import itertools
import re
import statistics
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from racing import race, stream_of
from timing import header, row
from workloads import normal, tree_parents

import tfops
from tfops import layers

SHAPES = list(itertools.product([16, 64, 256], [8, 128]))  # features, and rows of about 200 steps
Inputs = Callable[[int, int, int], Any]  # from the features, the rows and a batch's number
Side = tuple[Callable[[int], Callable[..., Any]], Inputs]  # the layer is made from the features


class Chain(keras.Layer):
    """Calls `function(inputs, *parts)`, where each of the `parts` is a layer."""

    def __init__(self, function: Callable[..., Any], *parts: keras.Layer) -> None:
        super().__init__()
        self.function, self.parts = function, list(parts)

    def build(self, input_shape: Any) -> None:
        pass

    def call(self, inputs: Any) -> Any:
        return self.function(inputs, *self.parts)


def lengths(rows: int, batch: int) -> np.ndarray:
    return 10 * np.random.default_rng(batch).integers(5, 36, rows)


def ragged(values: Any, sizes: np.ndarray) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_lengths(values, sizes)


def steps(features: int, rows: int, batch: int) -> tf.RaggedTensor:
    return ragged(normal(lengths(rows, batch).sum(), features), lengths(rows, batch))


def with_like(more: int) -> Inputs:
    def make(features: int, rows: int, batch: int) -> list[tf.RaggedTensor]:
        long = 2 * lengths(rows, batch) + more
        return [steps(features, rows, batch), ragged(np.zeros(long.sum(), "float32"), long)]

    return make


def pieces(features: int, rows: int, batch: int) -> list[tf.RaggedTensor]:
    """Two pieces for each word, their ids, and the words."""
    words = lengths(rows, batch) // 2
    return [steps(features, rows, batch), tf.ragged.range(2 * words) // 2, tf.ragged.range(words)]


def trees(features: int, rows: int, batch: int) -> list[tf.RaggedTensor]:
    parents = tree_parents("ast_depth2", batch)[:rows]
    links = ragged(np.concatenate(parents), np.array(list(map(len, parents))))
    return [links.with_values(normal(len(links.values), features)), links]


def conv(size: int, strides: int, **options: Any) -> Callable[[int], keras.Layer]:
    return lambda n: layers.SequenceConv(n, size, strides=strides, **options)


def transpose(size: int, strides: int, **options: Any) -> Callable[[int], keras.Layer]:
    return lambda n: layers.SequenceConvTranspose(n, size, strides, **options)


def with_state(make: Callable[[int], keras.Layer], past: int) -> Callable[[int], keras.Layer]:
    def run(x: tf.RaggedTensor, layer: keras.Layer) -> tf.Tensor:
        y, state = layer(x, initial_state=tf.zeros([x.nrows(), past, x.shape[2]]))
        return after(tf.ensure_shape(state, [None, None, None]), y)

    return lambda n: Chain(run, make(n))


def after(unused: tf.Tensor, y: tf.RaggedTensor) -> tf.Tensor:
    """`y`, in a graph that must work out `unused` too."""
    with tf.control_dependencies([unused]):
        return tf.identity(y.flat_values)


def cells(x: Any, layer: keras.Layer) -> tf.Tensor:
    h, c = layer(x)
    return after(c.values, h)


def nest(inputs: int, *more: keras.Layer) -> Side:
    def run(x: Any, *parts: keras.Layer) -> Any:
        return functools.reduce(lambda y, part: part(y), parts, x[:inputs])

    return lambda _: Chain(run, layers.SequenceNest(), *more), pieces


def letters(features: int, rows: int, batch: int) -> list[tf.RaggedTensor]:
    """Logits, and a label for every fifth frame."""
    counts = lengths(rows, batch) // 5
    labels = np.random.default_rng(batch).integers(0, features - 1, counts.sum(), "int32")
    return [steps(features, rows, batch), ragged(labels, counts)]


def ctc(loss: Callable[[Any, Any], tf.Tensor]) -> Side:
    return lambda _: Chain(lambda x: loss(x[1], x[0])), letters


def tensorflows(sparse: bool) -> Side:
    def loss(labels: tf.RaggedTensor, logits: tf.RaggedTensor) -> tf.Tensor:
        given = [labels.to_sparse() if sparse else labels.to_tensor(), logits.to_tensor()]
        sizes = [tf.cast(x.row_lengths(), "int32") for x in (labels, logits)]
        return tf.nn.ctc_loss(*given, *sizes, logits_time_major=False, blank_index=-1)

    return ctc(loss)


def on_steps(new: Callable[[int], keras.Layer], old: Callable[[int], keras.Layer]) -> Any:
    return (new, steps), (old, steps)


def up(_: int) -> keras.Layer:
    return layers.SequenceUpSampling()


STREAM = {"padding": "causal", "return_state": True}
CTC = ctc(tfops.CTCLoss(reduction=None))
CASES: dict[tuple[str, str], tuple[Side, Side]] = {
    ("Convolution, size 10, stride 5, `padding=3`", '`"same"`'): on_steps(
        conv(10, 5, padding=3), conv(10, 5)
    ),
    ("Convolution, size 3, `padding=2`", '`"valid"`'): on_steps(
        conv(3, 1, padding=2), conv(3, 1, padding="valid")
    ),
    ("Transposed, size 10, stride 5, `padding=2`", '`"same"`'): on_steps(
        transpose(10, 5, padding=2), transpose(10, 5)
    ),
    ("Transposed, size 4, stride 2, a longer `like`", "A shorter one"): (
        (transpose(4, 2), with_like(1)),
        (transpose(4, 2), with_like(-1)),
    ),
    ("Upsampling, a longer `like`", "A shorter one"): ((up, with_like(1)), (up, with_like(-1))),
    ("Convolution, size 4, stride 2, a state", "No state"): on_steps(
        with_state(conv(4, 2, **STREAM), 3), conv(4, 2, padding="causal")
    ),
    ("Convolution, size 4, stride 2, a state", "Stride 1, a state"): on_steps(
        with_state(conv(4, 2, **STREAM), 3), with_state(conv(4, 1, **STREAM), 3)
    ),
    ("Transposed, size 4, stride 2, a state", '`"same"`'): on_steps(
        with_state(transpose(4, 2, **STREAM), 1), transpose(4, 2)
    ),
    ("`SequenceNest` with `like`", "Without"): (nest(3), nest(2)),
    ("`SequenceNest`, then `SequenceUnnest`", "`SequenceNest`"): (
        nest(2, layers.SequenceUnnest()),
        nest(2),
    ),
    ("`TreeLSTM` with its cells", "Without"): (
        (lambda n: Chain(cells, layers.TreeLSTM(n, return_state=True)), trees),
        (layers.TreeLSTM, trees),
    ),
    ("`CTCLoss`", "`tf.nn.ctc_loss`, dense labels"): (CTC, tensorflows(sparse=False)),
    ("`CTCLoss`", "`tf.nn.ctc_loss`, sparse labels"): (CTC, tensorflows(sparse=True)),
}


def ratios(sides: tuple[Side, Side], training: bool) -> list[float]:
    found = []
    for features, rows in SHAPES:
        streams = {
            name: stream_of(make(features), training, functools.partial(inputs, features, rows))
            for name, (make, inputs) in zip(("with", "without"), sides, strict=True)
        }
        times = race(streams)
        found.append(times["with"].warm / times["without"].warm)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names of the options")
    parser.add_argument("--shapes", action="store_true", help="print each shape's ratio too")
    arguments = parser.parse_args()
    header("Option", "Beside", "Training", "Inference")
    for names, sides in CASES.items():
        if re.search(arguments.only, names[0]):
            both = [ratios(sides, training) for training in (True, False)]
            means = [f"{statistics.geometric_mean(x):.2f} ({max(x):.2f})" for x in both]
            row(*names, *means, *([np.round(both, 2).tolist()] if arguments.shapes else []))
