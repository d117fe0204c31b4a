"""Saved models keep loading, and programs keep working. `record.py` writes the files."""

import dataclasses
import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.conformance.layers import SAMPLES
from tests.conformance.record import GOLDEN, SIGNATURES, TAGGER, public, results, signature
from tests.helpers import ROOT, assert_close, run_python


@pytest.mark.parametrize("sample", [*SAMPLES, TAGGER], ids=str)
def test_golden_model(sample):
    path = GOLDEN / f"{sample}.keras"
    model = keras.saving.load_model(path)
    with np.load(path.with_suffix(".npz")) as recorded:
        expected = dict(recorded)
    x = expected.pop("x")  # NumPy doesn't promise the same random numbers in every version
    x = sample.x.with_flat_values(x) if isinstance(sample.x, tf.RaggedTensor) else tf.constant(x)
    found = results(dataclasses.replace(sample, x=x), model)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(found[name], value)

    with zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("config.json"))["config"]["layers"][-1]["config"]
    assert saved.keys() <= model.layers[-1].get_config().keys()


def test_no_golden_model_is_left_out():
    assert {path.stem for path in GOLDEN.glob("*.keras")} == {x.name for x in [*SAMPLES, TAGGER]}


def test_signatures():
    found = {name: signature(x) for name, x in public().items()}
    assert found == json.loads(SIGNATURES.read_text())


def test_nothing_else_is_public():
    for module in (tfops, tfops.raw, tfops.layers):
        assert {name for name in vars(module) if name[0] != "_"} == set(module.__all__)


def test_only_public_dependencies_and_no_keras_in_raw():
    for path in (ROOT / "tfops").rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert not any(x in source for x in ("keras.src", "tensorflow.python", "__internal__")), (
            path
        )
        assert path.parent.name != "raw" or "import keras" not in source, path


def test_importing_prints_nothing_and_changes_nothing():
    script = """
import os, sys, warnings, keras, tensorflow as tf
def state():
    return dict(os.environ), list(warnings.filters), keras.config.dtype_policy().name
before = state()
print("START", file=sys.stderr, flush=True)
import tfops
print("END", file=sys.stderr, flush=True)
assert state() == before
tf.config.threading.set_intra_op_parallelism_threads(1)  # fails once TensorFlow has started
"""
    result = run_python("-c", script)
    assert result.stdout == ""
    assert "START\nEND\n" in result.stderr
