"""`python -m tests.conformance.spared`: save models that 0.4.0 refuses to run when newly built.

It was run with commit 49f49ad's `tfops` first on the path, and never overwrites a file.
"""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from tests.conformance.releases import RELEASES
from tests.helpers import flat
from tfops import layers

FOLDER = RELEASES.with_name("spared")
IDS = np.array([[1, 2, 3, 1], [2, 0, 0, 0]], "int32")


def _on_ids(function, count=1, **options):
    inputs = [keras.Input((None,), dtype="int32", **options) for _ in range(count)]
    x = L.Embedding(4, 2, mask_zero=not options)(inputs[0])
    return keras.Model(inputs if count > 1 else inputs[0], function(x, *inputs[1:]))


def _nested():
    x = keras.Input((None, None, 1), ragged=True)
    return keras.Model(x, layers.SequencePool("mean")(layers.SequenceTopK(2)(x)))


def _batch_norm(x):
    inner = keras.Sequential([L.UnitNormalization(1), L.BatchNormalization()])
    return layers.OnPadded(inner)(x, training=True)


# name: (how to make the model, its input, a part of the error)
MODELS = {
    "dense_for_ragged": (
        lambda: _on_ids(layers.SequencePool("mean"), ragged=True),
        IDS,
        "must be ragged",
    ),
    "lost_mask": (
        lambda: _on_ids(lambda x: layers.SequencePool("mean")(x + layers.SequenceConv(2, 3)(x))),
        IDS,
        "must keep the mask",
    ),
    "nested_top_k": (
        _nested,
        tf.ragged.constant([[[[3.0], [1.0]], [[5.0]]]], ragged_rank=2),
        "put `ToRagged`",
    ),
    "batch_norm": (lambda: _on_ids(_batch_norm), IDS, "`follows_mask=True`"),
    "tree": (
        lambda: _on_ids(lambda *x: layers.TreePool("sum")(list(x)), 2),
        [IDS, np.array([[-1, 0, 0, 1], [-1, 0, 0, 0]], "int32")],
        "padded with -1",
    ),
    "nest": (
        lambda: _on_ids(lambda *x: layers.SequenceNest()(list(x)), 2),
        [IDS, np.array([[0, -1, 0, 1], [0, -1, -1, -1]], "int32")],
        "must not repeat an id",
    ),
}

if __name__ == "__main__":
    FOLDER.mkdir()
    outputs = {}
    for name, (make, inputs, _) in MODELS.items():
        keras.utils.set_random_seed(0)
        model = make()
        model.save(FOLDER / f"{name}.keras")
        outputs[name] = np.asarray(flat(model(inputs))).tolist()
    (FOLDER / "outputs.json").write_text(json.dumps(outputs) + "\n")
