import math

import pytest
import tensorflow as tf

from tfops._jit import sizes


@pytest.fixture(autouse=True)
def _nan_filler(monkeypatch):
    """The plain step fills floats with NaN, and ids with one that no table has."""
    pad_to = sizes.pad_to

    def spoiled(x, size):
        filler = math.nan if x.dtype.is_floating else True if x.dtype.is_bool else 99
        return pad_to(x, size, 0, tf.constant(filler, x.dtype))

    monkeypatch.setattr(sizes, "pad_to", spoiled)


@pytest.fixture
def uncompiled(monkeypatch):
    """Run the program without XLA. That starts sooner, and checks every index."""
    function = tf.function
    monkeypatch.setattr(tf, "function", lambda *x, jit_compile=None, **how: function(*x, **how))
