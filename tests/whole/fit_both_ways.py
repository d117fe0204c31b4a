"""`fit_both_ways.py DIRECTORY`: train masked models on five batches, compiled whole and not.

It prints, for each model, how often XLA compiled and how far apart the two ended. XLA dumps what it
compiles in the directory. It reads its flags once, so this needs a fresh process.
"""

import json
import os
import sys
import warnings
from pathlib import Path

os.environ["XLA_FLAGS"] = f"--xla_dump_to={sys.argv[1]}"

import keras
import numpy as np
from keras import layers as K

import tfops
from tfops import layers as L

warnings.filterwarnings("error", "tfops is working on ragged or masked rows inside")
ROWS, STEPS = 4, 13


def classifier(x):
    x = L.SpectralNorm(L.SequenceConv(6, 3, strides=2, activity_regularizer="l2"))(x)
    x = L.PerStep(keras.Sequential([K.Dense(4), K.BatchNormalization(), K.ReLU()]))(x)
    x = L.SequenceConv(4, 2, groups=4, padding_trainable=True, activation="tanh")(x)
    x = L.SequenceWindowPool(2, padding="same")(x)
    pools = [K.Flatten()(L.SequenceTopK(2)(x)), L.SequenceConvPool(3, 2, padding="valid")(x)]
    return K.Dense(3)(K.Concatenate()(pools))


def tagger(x):
    x = L.PerStep(K.Add())([x, L.PerStep(K.Embedding(STEPS, 4))(L.SequencePositions()(x))])
    x = L.OnPadded(K.Attention())([x, x])
    weighted = L.PerStep(K.Multiply())([x, L.SequenceSoftmax()(x)])
    context = L.SequenceExpand()([L.SequencePool("sum")(weighted), x])
    x = L.RaggedReshape((-1,))(L.PerStep(K.Concatenate())([x, context]))
    return L.PerStep(K.Dense(3))(L.ShuffleChannel(2)(x))


def balanced(labels, logits):
    """Each step's value depends on the labels of all the steps."""
    wanted = keras.ops.one_hot(labels, 3)
    return -keras.ops.sum(
        wanted * keras.ops.log_softmax(logits) / (1 + keras.ops.sum(wanted, 0)), -1
    )


def own_loss(x):
    down = L.SequenceGroupNorm(2)(L.SequenceUpSampling()(L.SequenceWindowPool(1, 4)(x)))
    y, state = L.SequenceConv(4, 2, padding="causal", return_state=True)(x)
    y = L.SequenceConv(4, 2, padding="causal")(y, initial_state=state)
    y = L.PerStep(K.Add())([y, L.SequenceExpand()([L.SequencePool()(down), y])])
    return L.SequenceConvTranspose(3, 3)(y)


def trained(body, jit_compile):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, body(K.Embedding(9, 4, mask_zero=True)(ids)))
    loss, metric = keras.losses.SparseCategoricalCrossentropy(from_logits=True), "accuracy"
    rng = np.random.default_rng(0)
    if body is tagger:
        loss, metric = tfops.PerStepLoss(loss, class_weight={1: 2}), tfops.PerStepMetric(metric)
    elif body is own_loss:
        loss, metric = tfops.PerStepLoss(balanced), tfops.PerStepMetric(balanced, "again")
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=[metric], jit_compile=jit_compile)
    assert model.jit_compile == jit_compile
    share = np.repeat([0.9, 0.3, 0, 1, 0.6], ROWS)[:, None]  # of real steps, in each batch
    x = rng.integers(1, 9, (5 * ROWS, STEPS)) * (rng.random((5 * ROWS, STEPS)) < share)
    y = rng.integers(0, 3, len(x) if body is classifier else x.shape)
    weights = rng.uniform(0.5, 2, len(x))
    history = model.fit(x, y, ROWS, sample_weight=weights, shuffle=False, verbose=0).history
    return np.concatenate([np.ravel(x) for x in [*model.get_weights(), *history.values()]])


def compilations():
    return len(list(Path(sys.argv[1]).glob("*before_optimizations.txt")))


results = {}
for body in (classifier, tagger, own_loss):
    expected, before = trained(body, False), compilations()
    apart = float(np.abs(trained(body, True) - expected).max())
    results[body.__name__] = {"compilations": compilations() - before, "apart": apart}
print(json.dumps(results))
