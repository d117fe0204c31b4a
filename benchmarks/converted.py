"""The memory that one request adds, in a SavedModel and in each converter's runtime."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CI"] = "true"  # turns OpenVINO's telemetry off

import contextlib
import io
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from timing import header, row

import tfops
from tfops import layers as L

RUNTIMES = ["SavedModel", "LiteRT", "ONNX Runtime", "OpenVINO"]
FEATURES, ROWS, LENGTH = 8, 64, 100
Request = dict[str, np.ndarray]
# Each is a function of the steps `x` and of their `parents`, which also serve as indices.
LAYERS: dict[str, Callable[[Any, Any], Any]] = {
    "SequenceConv": lambda x, _: L.SequenceConv(8, 5)(x),
    "SequenceConv, dilated and depthwise": lambda x, _: L.SequenceConv(
        8, 31, dilation_rate=8, groups=8
    )(x),
    "SequenceConv, masked": lambda x, _: L.ToRagged()(L.SequenceConv(8, 5)(first_8(x))),
    "SequenceConvTranspose": lambda x, _: L.SequenceConvTranspose(8, 4, 2)(x),
    "SequenceUpSampling": lambda x, _: L.SequenceUpSampling()(x),
    "SequencePool, max": lambda x, _: L.SequencePool()(x),
    "SequencePool, mean": lambda x, _: L.SequencePool("mean")(x),
    "SequenceWindowPool": lambda x, _: L.SequenceWindowPool(3, 2)(x),
    "SequenceTopK": lambda x, _: L.SequenceTopK(4)(x),
    "SequenceSoftmax": lambda x, _: L.SequenceSoftmax()(x),
    "SequenceGroupNorm": lambda x, _: L.SequenceGroupNorm(2)(x),
    "SequenceExpand": lambda x, _: L.SequenceExpand()([L.SequencePool("first")(x), x]),
    "SequenceGather": lambda x, parents: L.SequenceGather()([x, parents]),
    "SequenceNest, SequencePositions": lambda x, _: L.SequenceNest()([x, L.SequencePositions()(x)]),
    "TreeConv": lambda x, parents: L.TreeConv(8)([x, parents]),
    "TreeCoding": lambda x, parents: L.TreeCoding()([x, parents]),
    "TreeLSTM": lambda x, parents: L.TreeLSTM(8)([x, parents]),
    "TreePool, three_way": lambda x, parents: L.TreePool("three_way")([x, parents]),
    "TreeParent": lambda x, parents: L.TreeParent()([x, parents]),
}


def first_8(x: Any) -> Any:
    """A padded batch with a mask, whose size doesn't depend on the longest row."""
    return L.SequenceTopK(8)(x)


def forest(lengths: np.ndarray, features: int, stars: bool = False) -> Request:
    rng, splits = np.random.default_rng(0), np.cumsum([0, *lengths])
    steps = np.concatenate([np.arange(n) for n in lengths])
    parents = np.where(steps, 0 if stars else rng.integers(0, np.maximum(steps, 1)), -1)
    values = rng.standard_normal((len(steps), features), "float32")
    named = {"x_values": values, "parents_values": parents.astype("int32")}
    return named | dict.fromkeys(["x_row_splits", "parents_row_splits"], splits)


def even(times: int) -> Request:
    return forest(np.full(ROWS * times, LENGTH), FEATURES)


def lopsided(times: int) -> Request:
    """Half of the steps are in one row, and most rows are empty. Each tree is a star."""
    half = ROWS * LENGTH * times // 2
    return forest(np.array([half, *[10] * (half // 10), *[0] * (half // 5)]), FEATURES, stars=True)


def converted(saved: Path, runtime: str) -> Path:
    if runtime == "LiteRT":
        converter = tf.lite.TFLiteConverter.from_saved_model(str(saved), ["serving_default"])
        (path := saved / "model.tflite").write_bytes(converter.convert())
    elif runtime == "ONNX Runtime":
        import tf2onnx

        loaded = tf.saved_model.load(saved)
        serve = loaded.signatures["serving_default"]
        specs = serve.structured_input_signature[1]
        function = tf.function(lambda *x: serve(**dict(zip(specs, x, strict=True))))
        path = saved / "model.onnx"
        tf2onnx.convert.from_function(function, [*specs.values()], opset=18, output_path=str(path))
    elif runtime == "OpenVINO":
        import openvino

        openvino.save_model(openvino.convert_model(saved), path := saved / "model.xml", False)
    return saved if runtime == "SavedModel" else path


def added(model: keras.Model, *series: list[Request]) -> Iterator[list[float]]:
    """For each runtime, the megabytes of each request. A series starts with a small request."""
    names = tuple(x.name for x in model.inputs)
    # Freed memory then leaves the process at once, so that earlier requests hide nothing.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384"}
    with tempfile.TemporaryDirectory() as directory:
        tfops.export_saved_model(model, saved := Path(directory, "saved"))
        for runtime in RUNTIMES:
            with contextlib.redirect_stdout(io.StringIO()):
                path, found = converted(saved, runtime), []
            for requests in series:
                files = [f"{directory}/{i}.npz" for i in range(len(requests))]
                for file, request in zip(files, requests, strict=True):
                    np.savez(file, **{k: v for k, v in request.items() if k.startswith(names)})
                script = Path(__file__).with_name("one_request.py")
                command = [sys.executable, script, runtime, path, *files]
                found += map(float, subprocess.check_output(command, env=environment).split())
            yield found


def long_request() -> None:
    """256 rows of 2,000 steps and 128 features, through a convolution and a max pool."""
    requests = [forest(np.full(rows, length), 128) for rows, length in [(2, 20), (256, 2000)]]
    dense = [{"x": x["x_values"].reshape(len(x["x_row_splits"]) - 1, -1, 128)} for x in requests]
    x, padded = (keras.Input((None, 128), ragged=ragged, name="x") for ragged in (True, False))
    ours = L.SequencePool()(L.SequenceConv(128, 5, activation="relu")(x))
    theirs = keras.layers.Conv1D(128, 5, padding="same", activation="relu")(padded)
    theirs = keras.Model(padded, keras.layers.GlobalMaxPooling1D()(theirs))
    header("A long request", "tfops, MB", "Keras, MB", "Over Keras")
    pairs = added(keras.Model(x, ours), requests), added(theirs, dense)
    for runtime, [a], [b] in zip(RUNTIMES, *pairs, strict=True):
        row(runtime, a, b, a / b)


def table(only: str = "") -> None:
    if re.search(only, "A long request"):
        long_request()
    header("MB at 1 and 10 times the size: even rows; lopsided", *RUNTIMES)
    small = forest(np.array([20, 20]), FEATURES)
    for name in filter(re.compile(only).search, LAYERS):
        x = keras.Input((None, FEATURES), ragged=True, name="x")
        parents = keras.Input((None,), dtype="int32", ragged=True, name="parents")
        uses_parents = name.startswith(("Tree", "SequenceGather"))
        model = keras.Model([x, parents] if uses_parents else x, LAYERS[name](x, parents))
        found = added(model, *([small, batch(1), batch(10)] for batch in (even, lopsided)))
        row(name, *("{:.0f}, {:.0f}; {:.0f}, {:.0f}".format(*figures) for figures in found))
