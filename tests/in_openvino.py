"""`in_openvino.py LAYER...`: for each, print on how many batches OpenVINO and TensorFlow differ."""

import sys
import tempfile

import keras
import numpy as np
import openvino
import tensorflow as tf

import tfops

FEATURES = 16


def wrong_batches(layer, directory):
    x = keras.Input((None, FEATURES), ragged=True, name="x")
    tfops.export_saved_model(keras.Model(x, layer(x)), directory)
    serve = tf.saved_model.load(directory).signatures["serving_default"]
    converted, rng, wrong = openvino.convert_model(directory), np.random.default_rng(0), 0
    for shortest in [0, 1, 1] * 4:  # a fault may show only in a model's first few batches
        run = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        for _ in range(5):
            splits = np.cumsum([0, *rng.integers(shortest, 6, rng.integers(1, 9))])
            values = rng.normal(size=(splits[-1], FEATURES)).astype("float32")
            inputs = {"x_values": values, "x_row_splits": splits}
            found = run(inputs)
            pairs = [(found[name], y) for name, y in serve(**inputs).items()]
            wrong += not all(a.shape == b.shape and np.allclose(a, b, atol=1e-5) for a, b in pairs)
    return wrong


if __name__ == "__main__":
    for source in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            print(wrong_batches(eval(source, {"keras": keras, **vars(tfops.layers)}), directory))
