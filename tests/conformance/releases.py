"""`python -m tests.conformance.releases COMMIT`: save a few models in every format, for good.

Run it with that commit's `tfops` first on the path, on the oldest Keras and on the newest.
It never overwrites a folder. `test_releases.py` opens what it wrote.
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

import tfops
from tests.helpers import flat
from tfops import layers

RELEASES = Path(__file__).parents[1] / "data" / "releases"
IDS = tf.ragged.constant([[1, 2, 3], [], [4, 0, 1, 2]])
PARENTS = tf.ragged.constant([[-1, 0, 0], [], [1, -1, 1, 2]])
STEPS = tf.sin(tf.reshape(tf.range(48.0), [3, 4, 4]))


def ragged():
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True, name=x) for x in "ab")
    x = layers.SequenceConv(4, 3, padding_trainable=True, activation="tanh")(L.Embedding(5, 4)(ids))
    x = layers.SpectralNorm(layers.TreeConv(2, 2, max_depth=3))([x, parents])
    x = layers.ShuffleChannel(2)(layers.RaggedReshape((-1,))(x))
    x = layers.SequencePool("average")(layers.PerStep(L.Dense(3))(x))
    return keras.Model([ids, parents], x)


def _dense(apply):
    x = keras.Input(STEPS.shape[1:], name="a")
    return keras.Model(x, apply(x))


def bidirectional():
    lstm = L.LSTM(2, recurrent_initializer="uniform", name="lstm")
    return _dense(layers.SpectralNorm(L.Bidirectional(lstm)))


def attention():
    return _dense(lambda x: layers.SpectralNorm(L.MultiHeadAttention(2, 2))(x, x))


def operator():
    return _dense(layers.SpectralNorm(L.SeparableConv1D(3, 2), operator_norm=True, max_norm=0.5))


# name: (how to make the model, its input)
MODELS = {
    "ragged": (ragged, [IDS, PARENTS]),
    "bidirectional": (bidirectional, STEPS),
    "attention": (attention, STEPS),
    "operator": (operator, STEPS),
}


def loose_objects():
    """What users pickle besides models."""
    return [
        tfops.PerStepLoss("mae"),
        tfops.trees.Tree(["a", "b"], [-1, 0]),
        tfops.raw.spectral_norm([[2.0]], [1.0], [1.0]),
        *(getattr(layers, name) for name in layers.__all__),
        tfops.PerStepMetric,
    ]


def state(model):
    """Every weight in order, and the order of the normalised weights."""
    [wrapper] = (x for x in model.layers if isinstance(x, layers.SpectralNorm))
    return {"weights": [w.tolist() for w in model.get_weights()], "order": list(wrapper.sigma)}


def record(folder):
    folder.mkdir(parents=True)
    for name, (make, inputs) in MODELS.items():
        keras.utils.set_random_seed(0)
        model = make()
        for weight in model.trainable_weights:  # so that no bias is zero
            weight.assign_add(keras.random.normal(weight.shape, stddev=0.01))
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
        with tempfile.TemporaryDirectory() as directory:
            tfops.export_saved_model(model, directory)
            shutil.make_archive(folder / f"{name}.saved_model", "zip", directory)
        output = np.asarray(flat(model(inputs))).tolist()
        (folder / f"{name}.json").write_text(json.dumps({"output": output, **state(model)}) + "\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(loose_objects()))


if __name__ == "__main__":
    record(RELEASES / f"{sys.argv[1]}-keras-{keras.__version__}")
