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
from tests.conformance.record import (
    GOLDEN,
    SIGNATURES,
    TAGGER,
    keeps_working,
    public,
    results,
    signature,
)
from tests.helpers import assert_close, run_python

pytestmark = pytest.mark.usefixtures("op_by_op")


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


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=0, *, e=0, c=2)", True),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, b=True, *, c=2)", False),
        ("(a, b=1, *, c=3)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1, c=2)", False),
        ("(a, b=1)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, **others)", False),
    ],
)
def test_only_an_optional_argument_may_be_added(new, allowed):
    assert keeps_working("(a, b=1, *, c=2)", new) == allowed


def test_signatures():
    found = {name: signature(x) for name, x in public().items()}
    recorded = json.loads(SIGNATURES.read_text())
    assert found.keys() == recorded.keys()
    assert [name for name in found if not keeps_working(recorded[name], found[name])] == []


def test_nothing_else_is_public():
    for module in (tfops, tfops.raw, tfops.layers):
        assert {name for name in vars(module) if name[0] != "_"} == set(module.__all__)


@pytest.mark.slow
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
assert tfops._core.mode._xla is False  # from the variable
tf.config.threading.set_intra_op_parallelism_threads(1)  # fails once TensorFlow has started
"""
    result = run_python("-c", script, TFOPS_XLA="0")
    assert result.stdout == ""
    assert "START\nEND\n" in result.stderr
