"""Every file that a release wrote still opens whole. `releases.py` writes them."""

import json
import pickle
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.conformance.releases import MODELS, RELEASES, loose_objects, state
from tests.helpers import assert_close, plain


def _version(text):
    return tuple(map(int, text.split(".")[:2]))


@pytest.fixture(params=sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def folder(request):
    if _version(request.param.name.split("-")[-1]) > _version(keras.__version__):
        pytest.skip("written by a later Keras")
    return request.param


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("suffix", ["keras", "weights.h5", "pickle"])
@pytest.mark.slow
def test_model(folder, name, suffix):
    (make, inputs), path = MODELS[name], folder / f"{name}.{suffix}"
    expected = json.loads((folder / f"{name}.json").read_text())
    if suffix == "keras":
        model = keras.saving.load_model(path)
    elif suffix == "pickle":
        model = pickle.loads(path.read_bytes())
    else:
        keras.utils.set_random_seed(1)
        model = make()
        assert state(model)["weights"] != expected["weights"]
        model.load_weights(path)
    assert_close(model(inputs), np.array(expected.pop("output")))
    # The output alone wouldn't show swapped vectors: SpectralNorm would just converge again.
    assert state(model) == expected


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_saved_model(folder, name, tmp_path):
    shutil.unpack_archive(folder / f"{name}.saved_model.zip", tmp_path)
    loaded, inputs = tf.saved_model.load(tmp_path), MODELS[name][1]
    pairs = zip("ab", tf.nest.flatten(inputs), strict=False)
    named = {key: x for pair in pairs for key, x in plain(*pair).items()}
    expected = np.array(json.loads((folder / f"{name}.json").read_text())["output"])
    assert_close(loaded.signatures["serving_default"](**named)["output_0"], expected)
    assert_close(loaded.serve(inputs), expected)


def test_pickled_objects(folder):
    loss, tree, result, *classes = pickle.loads((folder / "objects.pickle").read_bytes())
    assert float(loss(tf.ragged.constant([[1.0]]), tf.ragged.constant([[4.0]]))) == 3
    assert tree == tfops.trees.Tree(["a", "b"], [-1, 0])
    assert float(result.sigma) == 2
    assert set(classes) <= set(loose_objects()[3:])
