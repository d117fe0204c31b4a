"""Outputs and gradients recorded from PaddlePaddle 1.8.5 by `benchmarks/paddle/record.py`."""

import collections
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.axes import XLA, added
from tfops import raw

pytestmark = pytest.mark.usefixtures("op_by_op")

CASES = collections.defaultdict(dict)
with np.load(Path(__file__).parents[1] / "data" / "paddle.npz") as recorded:
    for key, value in recorded.items():
        case, field = key.rsplit("/", 1)
        CASES[case][field] = value if value.ndim else value.item()


def test_all_cases_are_there():
    assert len(CASES) == 126


@added(name=CASES, xla=XLA)
@pytest.mark.slow
def test_matches_paddle(name):
    arguments = dict(CASES[name])
    expected, upstream = arguments.pop("out"), arguments.pop("grad_out", None)
    gradients = {key[5:]: arguments.pop(key) for key in list(arguments) if key.startswith("grad_")}
    sources = {key: tf.Variable(arguments[key]) for key in gradients}
    arguments.update(sources)
    with tf.GradientTape() as tape:
        if "row_splits" in arguments:
            splits = arguments.pop("row_splits")
            arguments["x"] = tf.RaggedTensor.from_row_splits(arguments["x"], splits)
        result = getattr(raw, name.split("/")[0])(**arguments)
        result = getattr(result, "flat_values", getattr(result, "weight", result))

    tolerance = {"float32": 1e-5, "float64": 1e-7}[expected.dtype.name]
    close = {"rtol": tolerance, "atol": tolerance}
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(result, expected, **close)
    if sources:
        for key, gradient in tape.gradient(result, sources, tf.constant(upstream)).items():
            np.testing.assert_allclose(gradient, gradients[key], err_msg=key, **close)
