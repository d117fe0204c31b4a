"""Time the layers over many shapes, as a multiple of Keras's time on as many steps with no padding.

The tree layers, which Keras lacks, are timed against PyTorch, on a CPU only.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import argparse
import importlib.util
import platform
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import converted
import keras
import models
import numpy as np
import shapes
import tensorflow as tf
import whole
from keras.layers import LayerNormalization
from racing import Stream, free_at_once, peak_megabytes, race, stream_of
from timing import ON_GPU, header, row
from with_tensorflow import flat_links
from workloads import normal

import tfops
from tfops import layers

torch_layers = (
    importlib.import_module("torch_layers")
    if importlib.util.find_spec("torch") and not ON_GPU
    else None
)
POOLS = {
    "max": (layers.SequencePool, keras.layers.GlobalMaxPooling1D),
    "mean": (lambda: layers.SequencePool("mean"), keras.layers.GlobalAveragePooling1D),
    "window max": (lambda: layers.SequenceWindowPool(3, 2), lambda: keras.layers.MaxPool1D(3, 2)),
    "window mean": (
        lambda: layers.SequenceWindowPool(3, 2, pool_type="mean"),
        lambda: keras.layers.AvgPool1D(3, 2),
    ),
    "top 4": (lambda: layers.SequenceTopK(4), lambda: keras.layers.Lambda(dense_top_4)),
}
# Each takes the number of features, and gives our layer and Keras's.
SPEECH = {
    "transpose, size 4, stride 2": lambda n: (
        layers.SequenceConvTranspose(n, 4, 2),
        keras.layers.Conv1DTranspose(n, 4, 2, "same"),
    ),
    "transpose, size 3": lambda n: (
        layers.SequenceConvTranspose(n, 3),
        keras.layers.Conv1DTranspose(n, 3, 1, "same"),
    ),
    "causal with a state, size 3": lambda n: (
        WithState(n, 3, padding="causal", return_state=True),
        keras.layers.Conv1D(n, 3, padding="causal"),
    ),
    "upsampling": lambda _: (layers.SequenceUpSampling(), keras.layers.UpSampling1D()),
    "group norm": lambda _: (layers.SequenceGroupNorm(4), keras.layers.GroupNormalization(4)),
}
CHOICES = {
    "SequenceConvPool": lambda _: (layers.SequenceConvPool(128, 5, activation="relu"), conv_max()),
    "SequenceConv, SequencePool": lambda _: (
        keras.Sequential([layers.SequenceConv(128, 5, activation="relu"), layers.SequencePool()]),
        conv_max(),
    ),
    "Bare LayerNormalization": lambda _: (LayerNormalization(), LayerNormalization()),
    "PerStep(LayerNormalization)": lambda _: (
        layers.PerStep(LayerNormalization()),
        LayerNormalization(),
    ),
}
TREES = {
    "TreeConv, depth 2": lambda units: layers.TreeConv(units, activation="relu"),
    "TreeConv, depth 4": lambda units: layers.TreeConv(units, max_depth=4, activation="relu"),
    "TreeCoding": lambda _: layers.TreeCoding(),
    "TreeLSTM": layers.TreeLSTM,
    "TreePool": lambda _: layers.TreePool(),
    "TreeParent": lambda _: layers.TreeParent(),
}


class Case(NamedTuple):
    """A layer and its rivals. The functions take whether to train."""

    family: str
    label: str
    contenders: dict[str, Callable[[bool], Stream]]
    shape: tuple[int, ...]  # of the input, on average


class WithState(layers.SequenceConv):
    def __call__(self, x: tf.RaggedTensor, **kwargs: Any) -> Any:
        state = tf.zeros([x.nrows(), self.kernel_size - 1, x.shape[2]])
        return super().__call__(x, initial_state=state, **kwargs)[0]


def dense_top_4(x: tf.Tensor) -> tf.Tensor:
    """Keras has no such layer. This one skips putting the four back in their order."""
    return tf.math.top_k(tf.transpose(x, [0, 2, 1]), 4).values


def conv_max() -> keras.Layer:
    conv = keras.layers.Conv1D(128, 5, padding="same", activation="relu")
    return keras.Sequential([conv, keras.layers.GlobalMaxPooling1D()])


def as_ragged(values: Any, splits: np.ndarray) -> tf.RaggedTensor:
    """Arrays stay on the host, as those of a `tf.data` pipeline do."""
    with tf.device("CPU:0"):
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def in_torch(name: str, *arguments: Any) -> Callable[[], Any]:
    return getattr(torch_layers, name)(*arguments)


def on_rows(
    ours: keras.Layer, theirs: keras.Layer, torch: Any, shape: tuple[int, int, int]
) -> dict[str, Callable[[bool], Stream]]:
    """Our batches have new lengths each time. The rivals have one dense batch of the same size."""
    rows, length, features = shape
    values = tf.constant(normal(rows * length + 100, features))
    dense = tf.reshape(values[: rows * length], shape)

    def ragged(batch: int) -> tf.RaggedTensor:
        lengths = shapes.lengths(rows, length, batch)
        return as_ragged(values[: lengths.sum()], np.cumsum([0, *lengths]))

    def pytorch(training: bool) -> Stream:
        run = torch(training)
        return lambda _: run

    for layer in (ours, theirs):
        layer.build((None, None, features))
    return {
        "tfops": lambda training: stream_of(ours, training, ragged),
        "Keras": lambda training: stream_of(theirs, training, lambda _: dense),
        "PyTorch": pytorch,
    }


def convolutions(seed: int) -> Iterator[Case]:
    for s in shapes.convolutions(seed):
        options = {"strides": s.stride, "dilation_rate": s.dilation}
        options |= {"padding": "same", "activation": "relu"}
        ours = layers.SequenceConv(s.filters, s.size, groups=s.groups, **options)
        if s.groups == s.features:
            theirs = keras.layers.DepthwiseConv1D(s.size, **options)
        else:
            theirs = keras.layers.Conv1D(s.filters, s.size, groups=s.groups, **options)
        torch = partial(in_torch, "convolution", s)
        shape = (s.rows, s.length, s.features)
        yield Case(s.family, str(s), on_rows(ours, theirs, torch, shape), shape)


def pools(_: int) -> Iterator[Case]:
    for name, (ours, theirs) in POOLS.items():
        for features, length in shapes.POOLED:
            shape = (min(2_000_000 // features, 200_000) // length, length, features)
            torch = partial(in_torch, "pool", name, *shape)
            label = f"{name}, {features} features, rows of {length}"
            yield Case(name.capitalize(), label, on_rows(ours(), theirs(), torch, shape), shape)


def beside_keras(table: dict[str, Callable[[int], Any]], _: int) -> Iterator[Case]:
    for name, make in table.items():
        for features, length in [(16, 2000), (64, 20), (128, 200), (256, 500)]:
            shape = (max(1_000_000 // features // length, 1), length, features)
            contenders = on_rows(*make(features), None, shape)
            del contenders["PyTorch"]
            label = f"{name}, {features} features, rows of {length}"
            yield Case(name[0].upper() + name[1:], label, contenders, shape)


def on_trees(
    name: str, kind: str, features: int, units: int
) -> dict[str, Callable[[bool], Stream]]:
    layer, values = TREES[name](units), tf.constant(normal(3 * shapes.NODES, features))

    def layout(batch: int) -> dict[str, np.ndarray]:
        trees = shapes.forest(kind, batch)
        return {"splits": np.cumsum([0, *map(len, trees)]), "parents": np.concatenate(trees)}

    def inputs(batch: int) -> list[tf.RaggedTensor]:
        splits, parents = layout(batch).values()
        return [as_ragged(x, splits) for x in (values[: splits[-1]], parents)]

    def pytorch(training: bool) -> Stream:
        return lambda i: torch_layers.tree(name, flat_links(layout(i)), features, units, training)

    layer.build([(None, None, features), (None, None)])
    return {"tfops": lambda training: stream_of(layer, training, inputs), "PyTorch": pytorch}


def trees(_: int) -> Iterator[Case]:
    """Every shape of tree at one width, and every width on syntax trees."""
    cases = [(kind, 128, 128) for kind in shapes.FORESTS[1:]]
    for name in TREES:
        for kind, features, units in cases + [("syntax", *widths) for widths in shapes.WIDTHS]:
            has_units = "Conv" in name or "LSTM" in name
            width = f"{features} to {units}" if has_units else f"{features} features"
            shape = (sum(map(len, shapes.forest(kind, 0))), features)
            yield Case(
                name, f"{name}, {width}, {kind}", on_trees(name, kind, features, units), shape
            )


def compiled(ours: Callable[[bool], Stream]) -> Stream:
    """A function keeps the setting that its first call traced it under."""
    stream = ours(True)
    tfops.set_xla(True)
    stream(0)()
    tfops.set_xla("auto")
    return stream


def measure(case: Case, xla: bool) -> list[float]:
    """The figures under `COLUMNS`, with NaN for a contender that is missing."""
    contenders = {k: v for k, v in case.contenders.items() if k != "PyTorch" or torch_layers}
    streams = {name: make(True) for name, make in contenders.items()}
    extra = {"XLA": compiled(contenders["tfops"])} if xla else {}
    training = race(streams | extra)
    inference = race({name: make(False) for name, make in contenders.items()})

    def over(results: dict[str, Any], name: str, other: str) -> float:
        return results[name].warm / results[other].warm if {name, other} <= {*results} else np.nan

    return [
        1e3 * training["tfops"].warm,
        *(over(x, "tfops", other) for other in ("Keras", "PyTorch") for x in (training, inference)),
        over(training, "XLA", "tfops"),
    ]


def measure_memory(case: Case) -> list[float]:
    """The figures under `MEMORY_COLUMNS`."""

    def peak(name: str, training: bool) -> float:
        make = case.contenders.get(name)
        return peak_megabytes(make(training)(0)) if make else np.nan

    training, inference = peak("tfops", True), peak("tfops", False)
    data = 4e-6 * (np.prod(case.shape) + np.size(case.contenders["tfops"](False)(0)()))
    return [training, training / peak("Keras", True), inference / data]


MEMORY_COLUMNS = ["Peak in training, MB", "Over Keras", "Inference, over its input and output"]
COLUMNS = [
    "Training, ms",
    "Over Keras, training",
    "Inference",
    "Over PyTorch, training",
    "Inference",
    "Compiled over default",
]
SWEEPS = {
    "convolutions": convolutions,
    "pools": pools,
    "speech": partial(beside_keras, SPEECH),
    "choices": partial(beside_keras, CHOICES),
    "trees": trees,
}


def summarise(results: dict[str, list[list[float]]], columns: list[str]) -> None:
    header("Geometric mean (worst)", "Shapes", *columns[1:])
    fair = [x for family in shapes.FAMILIES[:2] for x in results.get(family, [])]
    for family, figures in ({"Convolution and depthwise": fair} | results).items():
        if figures:
            ratios = np.transpose(figures)[1:]
            cells = [f"{np.exp(np.log(x).mean()):.2f} ({x.max():.2f})" for x in ratios]
            row(family, len(figures), *(cell.replace("nan (nan)", "") for cell in cells))


def draw(results: dict[str, list[list[float]]], path: str) -> None:
    from matplotlib import pyplot as plt

    figure, panels = plt.subplots(1, 2, sharey=True, layout="constrained", figsize=(9, 5))
    rival = [1 if "Tree" not in family else 3 for family in results]
    for offset, (axes, title) in enumerate(zip(panels, ["Training", "Inference"], strict=True)):
        for i, figures in enumerate(results.values()):
            ratios = np.array(figures)[:, rival[i] + offset]
            places = i + np.linspace(-0.25, 0.25, len(ratios))
            axes.scatter(ratios, places, 14, "#0072b2" if rival[i] == 1 else "#e69f00")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", title=title)
        ticks = [0.01, 0.1, 0.5, 1, 2, 5]
        axes.set_xticks(ticks, map(str, ticks))
    panels[0].set_yticks(range(len(results)), results)
    panels[0].invert_yaxis()
    figure.supxlabel("Our time over Keras's (blue) or PyTorch's (orange). Left is faster.")
    figure.savefig(path, dpi=110)


def processor() -> str:
    if ON_GPU:
        gpu = tf.config.list_physical_devices("GPU")[0]
        return tf.config.experimental.get_device_details(gpu).get("device_name", "A GPU")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"


def main() -> None:
    parts = [*SWEEPS, "models", "whole", "converted"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"some of {parts}")
    parser.add_argument("--seed", type=int, default=0, help="another gives other convolutions")
    parser.add_argument("--only", default="", help="just the shapes whose label matches this")
    parser.add_argument("--xla", action="store_true", help="also time `set_xla(True)`")
    parser.add_argument("--memory", action="store_true", help="peak memory in place of times")
    parser.add_argument("--chart", help="where to draw a chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {parts}")

    if arguments.memory:
        free_at_once()
    columns = MEMORY_COLUMNS if arguments.memory else COLUMNS

    print(f"{processor()}; TensorFlow {tf.__version__}, Keras {keras.__version__}")
    results: dict[str, list[list[float]]] = {}
    for part in filter(SWEEPS.get, arguments.parts):
        header(part.capitalize(), *columns)
        for case in SWEEPS[part](arguments.seed):
            if re.search(arguments.only, case.label):
                figures = measure_memory(case) if arguments.memory else measure(case, arguments.xla)
                results.setdefault(case.family, []).append(figures)
                row(case.label, *("" if np.isnan(x) else x for x in figures))
    first = [family for family in shapes.FAMILIES if family in results]
    results = {family: results[family] for family in [*first, *results]}
    if results:
        summarise(results, columns)
    if "converted" in arguments.parts:
        converted.table(arguments.only)
    if arguments.memory:
        return
    if results and arguments.chart:
        draw(results, arguments.chart)
    if "models" in arguments.parts:
        models.table()
    if "whole" in arguments.parts:
        whole.table()


if __name__ == "__main__":
    main()
