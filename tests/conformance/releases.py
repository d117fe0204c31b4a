"""`python -m tests.conformance.releases COMMIT`: save a few models in every format, for good.

Run it with that commit's `tfops` first on the path, on the oldest Keras and on the newest.
It never overwrites a folder. `test_releases.py` opens what it wrote.

A release gets the models in `ADDED` under its commit, which use the layers and options that it
added, and a record of its programming interface.
"""

import inspect
import json
import pickle
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

import tfops
from tests.conformance.layers import SAMPLES
from tests.conformance.record import public, signature
from tests.helpers import flat
from tfops import layers

RELEASES = Path(__file__).parents[1] / "data" / "releases"
IDS = tf.ragged.constant([[1, 2, 3], [], [4, 0, 1, 2]])
PARENTS = tf.ragged.constant([[-1, 0, 0], [], [1, -1, 1, 2]])
STEPS = tf.sin(tf.reshape(tf.range(48.0), [3, 4, 4]))


def _classical(layer, **options):
    """With the default of versions 0.1.0 to 0.3.0, as the changelog says to for their weights."""
    return layers.SpectralNorm(layer, power_iterations=1, **options)


def ragged():
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True, name=x) for x in "ab")
    x = layers.SequenceConv(4, 3, padding_trainable=True, activation="tanh")(L.Embedding(5, 4)(ids))
    x = _classical(layers.TreeConv(2, 2, max_depth=3))([x, parents])
    x = layers.ShuffleChannel(2)(layers.RaggedReshape((-1,))(x))
    x = layers.SequencePool("average")(layers.PerStep(L.Dense(3))(x))
    return keras.Model([ids, parents], x)


def _dense(apply):
    x = keras.Input(STEPS.shape[1:], name="a")
    return keras.Model(x, apply(x))


def bidirectional():
    lstm = L.LSTM(2, recurrent_initializer="uniform", name="lstm")
    return _dense(_classical(L.Bidirectional(lstm)))


def attention():
    return _dense(lambda x: _classical(L.MultiHeadAttention(2, 2))(x, x))


def operator():
    return _dense(_classical(L.SeparableConv1D(3, 2), operator_norm=True, max_norm=0.5))


def sequences():
    ids = keras.Input((None,), dtype="int32", name="a")
    x = layers.ToRagged()(L.Embedding(5, 4, mask_zero=True)(ids))
    x = L.Add()([x, layers.PerStep(L.Embedding(4, 4))(layers.SequencePositions()(x))])
    x = _classical(layers.SequenceConv(4, 2, groups=2), tolerance=0.01, per_group=True)(x)
    x = layers.OnPadded(L.GRU(4, return_sequences=True))(x)
    x = layers.PerStep(L.Multiply())([x, layers.SequenceSoftmax()(x)])
    x = L.Add()([x, layers.SequenceExpand()([layers.SequencePool("mean")(x), x])])
    x = layers.SequenceWindowPool(2, 1, "same", pool_type="average")(x)
    x = layers.ToPadded(4, pad_value=9)(layers.SequenceWindowPool(3, 1, "same")(x))
    return keras.Model(ids, layers.SequenceTopK(2, pad_value=-1.0)(x))


def trees():
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True, name=x) for x in "ab")
    x = _classical(layers.TreeCoding("elu"))([L.Embedding(5, 4)(ids), parents])
    x = L.Add()([x, layers.TreeParent()([x, parents])])
    pools = [layers.TreePool("three_way", top_fraction=0.3, pad_value=2.0), layers.TreePool("root")]
    return keras.Model([ids, parents], L.Concatenate()([pool([x, parents]) for pool in pools]))


def speech():
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True, name=x) for x in "ab")
    x = layers.SequenceGroupNorm(2)(L.Embedding(5, 4)(ids))
    short = _classical(layers.SequenceConv(4, 2, strides=2), learn_gain=True)(x)
    ups = [layers.SequenceConvTranspose(4, 3, 2), layers.SequenceUpSampling(2)]
    x = layers.SequenceGather()([L.Add()([up([short, x]) for up in ups]), parents])
    x = layers.SequenceNest()([layers.TreeLSTM(3)([x, parents]), layers.SequencePositions()(x)])
    return keras.Model([ids, parents], layers.SequenceConvPool(2, 2)(layers.SequencePool()(x)))


def codec():
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True, name=x) for x in "ab")
    x = layers.SpectralNorm(layers.TreeConv(4))([L.Embedding(5, 4)(ids), parents])
    x = L.Add()(layers.TreeLSTM(3, return_state=True)([x, parents]))
    x = layers.SequenceNest()([x, layers.SequencePositions()(x), parents])
    x = layers.SequenceUnnest()(layers.SequencePad((1, 0))(x))
    for layer in (
        layers.SequenceConv(3, 4, strides=2, context_start=-2, return_state=True),
        layers.SequenceConvTranspose(3, 4, 2, padding="causal", return_state=True),
    ):
        x, _ = layer(x, initial_state=layer(x)[1])
    x = layers.SequenceConv(3, 4, strides=2, padding=2)(x)
    x = layers.SequenceConvTranspose(2, 5, 3, padding=2, output_padding=1)(x)
    return keras.Model([ids, parents], layers.SequencePool("mean")(x))


def converted():
    """`remove_padding` adds layers that have no public name."""
    ids = keras.Input((None,), dtype="int32", name="a")
    with warnings.catch_warnings(action="ignore"):  # that these layers drop masks and read padding
        x = L.GRU(3, return_sequences=True)(L.Embedding(5, 4, mask_zero=True)(ids))
        x = L.GlobalMaxPooling1D()(L.Conv1DTranspose(3, 3, 2, "same", 1)(L.Cropping1D((1, 0))(x)))
        return tfops.remove_padding(keras.Model(ids, layers.SpectralNorm(L.Dense(2))(x)))


# name: (how to make the model, its input)
MODELS = {
    "ragged": (ragged, [IDS, PARENTS]),
    "bidirectional": (bidirectional, STEPS),
    "attention": (attention, STEPS),
    "operator": (operator, STEPS),
    "sequences": (sequences, IDS.to_tensor()),
    "trees": (trees, [IDS, PARENTS]),
    "speech": (speech, [IDS, PARENTS]),
    "codec": (codec, [IDS, PARENTS]),
    "converted": (converted, tf.ragged.boolean_mask(IDS, IDS > 0)),
}
ADDED = {
    "274421a": ["ragged", "bidirectional", "attention", "operator"],
    "86e9146": ["sequences", "trees"],
    "49f49ad": ["speech"],
    "5b41b0d": ["codec", "converted"],
}


def loose_objects():
    """What users pickle besides models."""
    return [
        tfops.PerStepLoss("mae", class_weight={2: 5}),
        tfops.trees.Tree(["a", "b"], [-1, 0], {"size": [1.5, 2.5]}),
        tfops.raw.spectral_norm([[2.0]], [1.0], [1.0]),
        *(getattr(layers, name) for name in layers.__all__),
        tfops.PerStepMetric,
        tfops.CTCLoss,
    ]


def interface():
    """The signature of each public function, class and method, and the keys of each config."""
    signatures = {name: signature(x) for name, x in public().items()}
    for name, x in public().items():
        for method, function in inspect.getmembers(x, inspect.isfunction):
            if method[0] != "_" and function.__module__.startswith("tfops."):
                signatures[f"{name}.{method}"] = signature(function)
    scorers = [tfops.PerStepLoss("mae"), tfops.PerStepMetric("mae"), tfops.CTCLoss()]
    objects = [x.make() for x in SAMPLES] + scorers
    configs = {keras.saving.get_registered_name(type(x)): sorted(x.get_config()) for x in objects}
    return {"signatures": signatures, "configs": configs}


def state(model):
    """Every weight in order, and the order of the normalised weights."""
    [wrapper] = (x for x in model.layers if isinstance(x, layers.SpectralNorm))
    return {"weights": [w.tolist() for w in model.get_weights()], "order": list(wrapper.sigma)}


def record(commit):
    folder = RELEASES / f"{commit}-keras-{keras.__version__}"
    folder.mkdir(parents=True)
    for name in ADDED[commit]:
        keras.utils.set_random_seed(0)
        make, inputs = MODELS[name]
        model = make()
        for weight in model.trainable_weights:  # so that no bias is zero
            weight.assign_add(keras.random.normal(weight.shape, stddev=0.01))
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        tf.train.Checkpoint(model=model).write(folder / f"{name}.checkpoint")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
        with tempfile.TemporaryDirectory() as directory:
            tfops.export_saved_model(model, directory)
            shutil.make_archive(folder / f"{name}.saved_model", "zip", directory)
        output = np.asarray(flat(model(inputs))).tolist()
        (folder / f"{name}.json").write_text(json.dumps({"output": output, **state(model)}) + "\n")
    tagger = keras.Sequential([keras.Input((None, 4)), layers.PerStep(L.Dense(3))])
    tagger.compile("sgd", tfops.PerStepLoss("mae", class_weight={2: 5}))
    tagger.save(folder / "class_weight.keras")
    tagger.compile("sgd", tfops.CTCLoss(0, "sum"))
    tagger.save(folder / "ctc.keras")
    (folder / "objects.pickle").write_bytes(pickle.dumps(loose_objects()))
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
