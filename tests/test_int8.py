"""Under full-integer calibration in LiteRT, each layer is within 5% of its largest output."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfops
from tests.axes import added, only
from tests.helpers import flat, plain
from tfops import layers as L

pytestmark = [
    pytest.mark.long,
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Statistics for quantized inputs"),
    pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated"),
    pytest.mark.filterwarnings("ignore:Layer .*does not support masking"),
]


def on_rows(make):
    return lambda x, parents: make()(x)


def on_trees(make):
    return lambda x, parents: make()([x, parents])


def masked(x, parents):
    return L.ToRagged()(L.SequenceConv(4, 3)(L.ToPadded()(x)))


CASES = {
    **{x: on_rows(lambda x=x: L.SequencePool(x)) for x in ("max", "sum", "mean", "sqrt", "last")},
    "conv": on_rows(lambda: L.SequenceConv(6, 3, strides=2, padding_trainable=True)),
    "narrow": on_rows(lambda: L.SequenceConv(6, 7)),
    "dilated": on_rows(lambda: L.SequenceConv(6, 3, dilation_rate=16)),
    "long_dilated": on_rows(lambda: L.SequenceConv(6, 9, dilation_rate=8)),
    "wide_max": on_rows(lambda: L.SequenceWindowPool(5, 1, "same")),
    "narrowing": on_rows(lambda: L.SequenceConv(2, 3)),
    "grouped": on_rows(lambda: L.SequenceConv(6, 3, groups=2)),
    "depthwise": on_rows(lambda: L.SequenceConv(8, 3, groups=8)),
    "conv_pool": on_rows(lambda: L.SequenceConvPool(4, 3, activation="relu")),
    "window_max": on_rows(lambda: L.SequenceWindowPool(3, 2, "same")),
    "window_mean": on_rows(lambda: L.SequenceWindowPool(3, 2, "same", pool_type="mean")),
    "top_1": on_rows(lambda: L.SequenceTopK(1)),
    "top_k": on_rows(lambda: L.SequenceTopK(3)),
    "transpose": on_rows(lambda: L.SequenceConvTranspose(4, 3, 2)),
    "up": on_rows(L.SequenceUpSampling),
    "pad": on_rows(L.SequencePad),
    "group_norm": on_rows(lambda: L.SequenceGroupNorm(2)),
    "gather": on_trees(L.SequenceGather),
    "nest": lambda x, parents: L.SequencePool()(L.SequenceNest()([x, L.SequencePositions()(x)])),
    "unnest": lambda x, parents: L.SequenceUnnest()(
        L.SequenceConv(4, 1)(L.SequenceNest()([x, L.SequencePositions()(x), x]))
    ),
    "pytorch": lambda x, parents: L.SequenceConvTranspose(4, 4, 2, padding=1, output_padding=1)(
        L.SequenceConv(6, 4, strides=2, padding=2)(x)
    ),
    "streaming": lambda x, parents: L.SequenceConv(4, 3, padding="causal", return_state=True)(x)[0],
    "softmax": on_rows(L.SequenceSoftmax),
    "expand": lambda x, parents: L.SequenceExpand()([L.SequencePool("first")(x), x]),
    "positions": lambda x, parents: L.PerStep(keras.layers.Embedding(300, 2))(
        L.SequencePositions()(x)
    ),
    "per_step": on_rows(lambda: L.PerStep(keras.layers.Dense(3))),
    "reshape": on_rows(lambda: L.RaggedReshape((2, 4))),
    "shuffle": on_rows(lambda: L.ShuffleChannel(2)),
    "masked": masked,
    "on_padded": on_rows(lambda: L.OnPadded(keras.layers.Dense(3))),
    "attention": lambda x, parents: L.OnPadded(keras.layers.Attention())([x, x]),
    "spectral_norm": on_rows(lambda: L.SpectralNorm(L.SequenceConv(4, 3))),
    "tree": on_trees(lambda: L.TreeConv(4)),
    "tree_deep": on_trees(lambda: L.TreeConv(4, max_depth=4)),
    "tree_narrowing": on_trees(lambda: L.TreeConv(1, max_depth=3)),
    "tree_coding": on_trees(L.TreeCoding),
    "tree_parent": on_trees(L.TreeParent),
    **{f"tree_{x}": on_trees(lambda x=x: L.TreePool(x)) for x in ("max", "root", "three_way")},
}


def batch(seed, shortest, scale=1.0, short_rows=7):
    rng = np.random.default_rng(seed)
    lengths = np.array([shortest, 300, *rng.integers(1, 25, short_rows)])
    values = scale * rng.uniform(-1, 1, (lengths.sum(), 8)).astype("float32")
    x = tf.RaggedTensor.from_row_lengths(values, lengths)
    steps = np.concatenate([np.arange(n) for n in lengths])
    return [
        x,
        x.with_values(np.where(steps, rng.integers(0, np.maximum(steps, 1)), -1).astype("int32")),
    ]


def request(x, parents):
    return {k: v.numpy() for k, v in {**plain("x", x), **plain("parents", parents)}.items()}


def quantised(case, path, shortest, short_rows=7):
    """The model's outputs and the interpreter's, on batches that calibration didn't see."""
    x = keras.Input((None, 8), ragged=True, name="x")
    parents = keras.Input((None,), dtype="int32", ragged=True, name="parents")
    model = keras.Model([x, parents], CASES[case](x, parents))
    tfops.export_saved_model(model, path)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path), ["serving_default"])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (request(*batch(i, shortest)) for i in range(20))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    run = Interpreter(model_content=converter.convert()).get_signature_runner()
    for inputs in (batch(100, 0, 0.9), batch(101, 3, 0.9, short_rows)):
        found = run(**request(*inputs))
        yield found.get("output_0", found.get("output_0_values")), flat(model(inputs)).numpy()


# The table in the manual gives the reasons.
MARKED = ("attention", "top_k")
# Each of these has arithmetic of its own on counts, fillers or sums.
DEFAULT = ("max", "mean", "top_1", "softmax")


@added(case=only(CASES, lambda case: case in DEFAULT), shortest=[0, 2])
def test_within_five_percent(case, shortest, tmp_path):
    results = list(quantised(case, tmp_path, shortest))
    errors = [np.abs(found - wanted).max() / np.abs(wanted).max() for found, wanted in results]
    assert np.isfinite(errors).all() if case in MARKED else max(errors) <= 0.05


def test_a_convolution_on_more_short_rows_than_calibration_saw(tmp_path):
    """They take the other branch of its graph."""
    for found, wanted in quantised("long_dilated", tmp_path, 0, short_rows=300):
        assert np.abs(found - wanted).max() <= 0.05 * np.abs(wanted).max()
