import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.axes import added, only
from tests.conformance.layers import PARENTS
from tfops.layers import (
    PerStep,
    RaggedReshape,
    SequenceConv,
    SequencePool,
    ShuffleChannel,
    SpectralNorm,
    TreeConv,
)


def train_and_discard():
    """Weak references to the handles of the weights, which own their memory."""
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = ShuffleChannel(2)(SequenceConv(64, 3)(L.Embedding(5, 64, mask_zero=False)(ids)))
    x = RaggedReshape((-1,))(PerStep(L.Dense(4))(TreeConv(4, max_depth=3)([x, parents])))
    model = keras.Model([ids, parents], SpectralNorm(L.Dense(1))(SequencePool()(x)))
    model.compile("sgd", "mse")
    model.fit([tf.ones_like(PARENTS), PARENTS], np.ones(3), verbose=0)
    return [weakref.ref(weight.value.handle) for weight in model.weights]


@added(xla=only([True, False], bool))
@pytest.mark.slow
def test_a_discarded_model_frees_its_weights():
    handles = train_and_discard()
    keras.utils.clear_session()
    gc.collect()
    assert [handle() for handle in handles] == [None] * 11
