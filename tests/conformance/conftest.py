from unittest import mock

import keras
import pytest


@pytest.fixture(autouse=True)
def _seed():
    """Seed all but TensorFlow, which would drop its cached kernels. No value here comes from it."""
    with mock.patch("tensorflow.random.set_seed"):
        keras.utils.set_random_seed(0)
