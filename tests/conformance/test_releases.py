"""Every file that a release wrote still opens whole. `releases.py` writes them."""

import json
import pickle
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.axes import full
from tests.conformance import spared
from tests.conformance.record import keeps_working, upgraded
from tests.conformance.releases import MODELS, RELEASES, interface, loose_objects, state
from tests.helpers import assert_close, flat, plain

pytestmark = pytest.mark.usefixtures("op_by_op")


def _version(text):
    return tuple(map(int, text.split(".")[:2]))


def each_file(*patterns):
    def case(path):
        writer, reader = _version(path.parent.name.split("-")[-1]), _version(keras.__version__)
        # A checkpoint names each layer by its place in a graph that Keras's versions build unalike.
        readable = writer == reader if path.suffix == ".index" else writer <= reader
        skip = pytest.mark.skipif(not readable, reason="this Keras can't read that one's file")
        # Across Keras's versions, a weights file and a pickle hold what the `.keras` file does.
        repeats = writer != reader and path.suffix in (".h5", ".pickle") and path.stem != "objects"
        return pytest.param(
            path, marks=[skip, full] if repeats else skip, id=f"{path.parent.name}-{path.name}"
        )

    paths = sorted(path for pattern in patterns for path in RELEASES.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", list(map(case, paths)))


def recorded(path):
    """How to make the model in this file, its input, and its output and state when it was saved."""
    name = path.name.split(".")[0]
    return *MODELS[name], json.loads(path.with_name(f"{name}.json").read_text())


FORMATS = ["keras", "weights.h5", "pickle", "checkpoint.index"]


@each_file(*(f"{name}.{suffix}" for name in MODELS for suffix in FORMATS))
@pytest.mark.slow
def test_model(path):
    make, inputs, expected = recorded(path)
    if path.suffix == ".keras":
        model = keras.saving.load_model(path)
    elif path.suffix == ".pickle":
        model = pickle.loads(path.read_bytes())
    else:
        keras.utils.set_random_seed(1)
        model = make()
        assert state(model)["weights"] != expected["weights"]
        if path.suffix == ".h5":
            model.load_weights(path)
        else:
            tf.train.Checkpoint(model=model).read(path.with_suffix("")).expect_partial()
    assert_close(model(inputs), np.array(expected.pop("output")))
    # The output alone wouldn't show swapped vectors: SpectralNorm would just converge again.
    assert state(model) == expected


@each_file("*.saved_model.zip")
@full  # a SavedModel holds no code of ours, so only a new TensorFlow can break one
@pytest.mark.slow
def test_saved_model(path, tmp_path):
    shutil.unpack_archive(path, tmp_path)
    loaded, (_, inputs, saved) = tf.saved_model.load(tmp_path), recorded(path)
    pairs = zip("ab", tf.nest.flatten(inputs), strict=False)
    named = {key: x for pair in pairs for key, x in plain(*pair).items()}
    assert_close(loaded.signatures["serving_default"](**named)["output_0"], saved["output"])
    assert_close(loaded.serve(inputs), saved["output"])


@each_file("class_weight.keras")
def test_a_compiled_loss_keeps_its_class_weights(path):
    loss = keras.saving.load_model(path).loss
    assert float(loss(tf.ragged.constant([[2.0]]), tf.ragged.constant([[5.0]]))) == 15


@each_file("ctc.keras")
def test_a_compiled_ctc_loss_keeps_its_blank_and_its_reduction(path):
    loss = keras.saving.load_model(path).loss
    logits = tf.RaggedTensor.from_tensor(tf.math.log([[[0.5, 0.2, 0.3]]] * 2))
    assert_close(loss(tf.ragged.constant([[2], []]), logits), -np.log(0.3 * 0.5))


@each_file("objects.pickle")
def test_pickled_objects(path):
    loss, tree, result, *classes = pickle.loads(path.read_bytes())
    first = path.parent.name.startswith("274421a")  # which had no class weights or features
    found = loss(tf.ragged.constant([[2.0]]), tf.ragged.constant([[5.0]]))
    assert float(found) == (3 if first else 15)
    assert tree == (tfops.trees.Tree(["a", "b"], [-1, 0]) if first else loose_objects()[1])
    assert float(result.sigma) == 2
    assert set(classes) <= set(loose_objects()[3:])


@each_file("interface.json")
def test_programs_keep_working(path):
    old, new = json.loads(path.read_text()), interface()
    for name, signature in old["signatures"].items():
        assert keeps_working(upgraded(name, signature), new["signatures"][name]), name
    for name, keys in old["configs"].items():
        assert set(keys) <= set(new["configs"][name]), name


@pytest.mark.parametrize("name", spared.MODELS)
def test_a_stored_model_that_trips_a_refusal_warns_and_computes_what_it_did(name, tmp_path):
    make, inputs, error = spared.MODELS[name]
    expected = json.loads((spared.FOLDER / "outputs.json").read_text())[name]
    keras.saving.load_model(spared.FOLDER / f"{name}.keras").save(tmp_path / "again.keras")
    stored = keras.saving.load_model(tmp_path / "again.keras")
    for run in (stored, tf.function(stored)):
        with pytest.warns(UserWarning, match=f"{error}.*saved before tfops 0.4.0"):
            assert_close(flat(run(inputs)), expected)
    make().save(tmp_path / "new.keras")
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=error):
        keras.saving.load_model(tmp_path / "new.keras")(inputs)
