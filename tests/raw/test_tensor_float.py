"""Lanczos's method ends in a few rounds when a GPU rounds its products, as emulated here."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import assert_close, normal
from tfops import raw
from tfops.raw._spectral import lanczos


@tf.custom_gradient
def rounded(x):
    """To the 10 bits of TensorFloat-32, in both passes."""
    bits = tf.bitcast(x, tf.int32) + 0x1000
    return tf.bitcast(bits & ~0x1FFF, tf.float32), rounded


def convolve(weight, x):
    return tf.nn.conv1d(x, weight, 1, "SAME")


@pytest.fixture
def rounds(gpu, op_by_op, monkeypatch):
    """A list that gets an entry for each round."""
    matmul, leading, found = tf.matmul, lanczos.squaring.leading, []
    monkeypatch.setattr(tf.config, "functions_run_eagerly", lambda: True)
    monkeypatch.setattr(tf.config.experimental, "tensor_float_32_execution_enabled", lambda: True)
    monkeypatch.setattr(tf, "matmul", lambda a, b, **how: matmul(rounded(a), rounded(b), **how))
    monkeypatch.setattr(tf.Tensor, "__matmul__", lambda a, b: tf.matmul(a, b))
    monkeypatch.setattr(lanczos.squaring, "leading", lambda x: (found.append(1), leading(x))[1])
    return found


@pytest.mark.parametrize("tolerance", [1e-4, 1e-6])
def test_a_matrix(rounds, tolerance):
    weight = normal(200, 200)
    sigma = raw.spectral_norm(weight, tf.ones(200), tf.ones(200), tolerance=tolerance).sigma
    assert_close(sigma / np.linalg.norm(weight.astype("float64"), 2), 1, tolerance)
    assert 0 < len(rounds) <= 7


def test_a_convolution(rounds):
    weight, x = normal(3, 8, 8), tf.ones([1, 32, 8])
    matrix = np.reshape(convolve(weight, tf.reshape(tf.eye(256), [256, 32, 8])), [256, 256])
    result = raw.operator_norm(
        weight, x, x, lambda w, x: rounded(convolve(rounded(w), rounded(x))), tolerance=1e-5
    )
    assert_close(result.sigma / np.linalg.norm(matrix, 2), 1, 1e-3)
    assert 0 < len(rounds) <= 7
