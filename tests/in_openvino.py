"""`in_openvino.py OUTPUT...`: for each, print on how many batches OpenVINO is wrong.

An output is an expression in the ragged inputs `x` and `parents`. OpenVINO must agree with
TensorFlow on good batches, and fail on one whose row splits decrease.
"""

import contextlib
import sys
import tempfile

import keras
import numpy as np
import openvino
import tensorflow as tf

import tfops

FEATURES = 16


def request(rng, shortest, longest):
    lengths = rng.integers(shortest, longest + 1, rng.integers(1, 9))
    splits, steps = np.cumsum([0, *lengths]), np.concatenate([np.arange(n) for n in lengths])
    return {
        "x_values": rng.normal(size=(splits[-1], FEATURES)).astype("float32"),
        "parents_values": np.where(steps, rng.integers(0, np.maximum(steps, 1)), -1).astype("i4"),
        **dict.fromkeys(["x_row_splits", "parents_row_splits"], splits),
    }


def wrong_batches(source, directory):
    inputs = {"x": keras.Input((None, FEATURES), ragged=True, name="x")}
    if "parents" in source:
        inputs["parents"] = keras.Input((None,), dtype="int32", ragged=True, name="parents")
    output = eval(source, {"keras": keras, **vars(tfops.layers), **inputs})
    tfops.export_saved_model(keras.Model(inputs, output), directory)
    serve = tf.saved_model.load(directory).signatures["serving_default"]
    converted, rng, wrong = openvino.convert_model(directory), np.random.default_rng(0), 0
    # A fault may show only in a model's first few batches.
    for lengths in [(1, 1), (0, 5), (1, 5)] * 4:
        run = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        for _ in range(5):
            given = {k: v for k, v in request(rng, *lengths).items() if k.split("_")[0] in inputs}
            found = run(given)
            pairs = [(found[name], y) for name, y in serve(**given).items()]
            wrong += not all(a.shape == b.shape and np.allclose(a, b, atol=1e-5) for a, b in pairs)
    bad = {k: np.array([0, 2, 1, len(given["x_values"])]) for k in given if k.endswith("splits")}
    with contextlib.suppress(RuntimeError):
        run(given | bad)
        wrong += 1
    return wrong


if __name__ == "__main__":
    for source in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            print(wrong_batches(source, directory), flush=True)
