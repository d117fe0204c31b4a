"""LiteRT and ONNX files, run in their real interpreters on sizes other than any seen before."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L

import tfops
from tests.axes import added, only
from tests.conformance.layers import EDGES, PARENTS
from tests.helpers import (
    assert_close,
    compiled_kernels,
    normal,
    padded,
    plain,
    rows,
    saved_graph,
    set_xla,
)
from tfops.layers import (
    OnPadded,
    PerStep,
    RaggedReshape,
    SequenceConv,
    SequenceConvPool,
    SequenceConvTranspose,
    SequenceExpand,
    SequenceGather,
    SequenceGroupNorm,
    SequenceNest,
    SequencePool,
    SequencePositions,
    SequenceSoftmax,
    SequenceTopK,
    SequenceUnnest,
    SequenceUpSampling,
    SequenceWindowPool,
    ShuffleChannel,
    SpectralNorm,
    ToPadded,
    ToRagged,
    TreeCoding,
    TreeConv,
    TreeLSTM,
    TreeParent,
    TreePool,
)

pytestmark = [
    pytest.mark.long,
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Statistics for quantized inputs"),
]

IMAGES, SEQUENCES = tf.constant(normal(2, 3, 3, 6)), rows([3, 0, 4], 4)
IDS = tf.constant([[1, 2, 3, 0], [0, 0, 0, 0], [0, 4, 1, 2]])
WIDE_AND_DEEP = tf.ragged.constant([list(range(-1, 299)), [], [-1] + [0] * 599])
# name: (the layers in turn, the inputs)
CASES = {
    "shuffle_last": (lambda: [ShuffleChannel(3)], [IMAGES]),
    "shuffle_first": (
        lambda: [ShuffleChannel(2, data_format="channels_first")],
        [tf.constant(normal(2, 6, 3, 3))],
    ),
    "spectral_norm": (
        lambda: [SpectralNorm(L.Conv2D(4, 2)), SpectralNorm(L.Dense(2), 1)],
        [IMAGES],
    ),
    "spectral_large": (
        lambda: [SpectralNorm(L.Dense(130)), SpectralNorm(L.Dense(130))],
        [tf.constant(normal(2, 3))],
    ),
    "conv": (
        lambda: [SequenceConv(6, 3, padding_trainable=True), SequenceConv(2, 2, strides=2)],
        [SEQUENCES],
    ),
    "conv_masked": (
        lambda: [L.Embedding(5, 4, mask_zero=True), SequenceConv(2, 3), SequencePool()],
        [IDS],
    ),
    "steps": (
        lambda: [PerStep(L.Dense(4)), RaggedReshape((2, 2)), SequencePool("average")],
        [SEQUENCES],
    ),
    "short_rows": (
        lambda: [SequenceConv(2, 9, dilation_rate=4, use_bias=False)],
        [rows([1, 2, 0] * 200, 4)],
    ),
    "grouped": (lambda: [SequenceConv(6, 3, groups=2), SequenceConv(6, 2, groups=6)], [SEQUENCES]),
    "conv_pool": (
        lambda: [SequenceConv(32, 7, strides=2), SequenceConvPool(2, 2)],  # the first is narrow
        [SEQUENCES],
    ),
    "window_pool": (
        lambda: [
            SequenceWindowPool(3, 1, "same"),
            SequenceWindowPool(3, 1, "same", pool_type="mean"),
            SequenceWindowPool(pool_type="average"),
        ],
        [SEQUENCES],
    ),
    "top_k": (lambda: [SequenceTopK(3)], [rows([5, 0, 2], 4)]),
    "up": (
        lambda: [SequenceGroupNorm(2), SequenceConvTranspose(3, 3, 2), SequenceUpSampling()],
        [SEQUENCES],
    ),
    "up_cut": (lambda: [SequenceConvTranspose(3, 3, 2)], [SEQUENCES, rows([5, 0, 8], 1)]),
    "pytorch": (
        lambda: [
            SequenceConv(3, 2, strides=2, padding=2),
            SequenceConvTranspose(2, 5, 2, padding=3, output_padding=1),
        ],
        [SEQUENCES],
    ),
    "up_longer": (lambda: [SequenceUpSampling()], [SEQUENCES, rows([7, 1, 2], 1)]),
    "unnest": (
        lambda: [lambda x: SequenceNest()([*x, x[0]]), SequenceSoftmax(), SequenceUnnest()],
        [SEQUENCES, tf.ragged.constant([[0, -1, 1], [], [0, 0, 1, 1]])],
    ),
    "gather": (lambda: [SequenceGather()], [SEQUENCES, PARENTS]),
    "nest": (
        lambda: [SequenceNest(), SequencePool()],
        [SEQUENCES, tf.ragged.constant([[0, -1, 2], [], [0, 0, 1, 1]])],
    ),
    "pad": (lambda: [tfops.layers.SequencePad((2, 1))], [SEQUENCES]),
    "softmax": (lambda: [SequenceSoftmax()], [SEQUENCES]),
    "expand": (lambda: [SequenceExpand()], [tf.constant(normal(3, 2)), SEQUENCES]),
    "positions": (lambda: [SequencePositions(), PerStep(L.Embedding(4, 2))], [SEQUENCES]),
    "to_padded": (lambda: [ToPadded(5)], [SEQUENCES]),
    "to_ragged": (lambda: [L.Embedding(5, 4, mask_zero=True), ToRagged()], [IDS]),
    "attention": (lambda: [OnPadded(L.Attention())], [SEQUENCES, rows([1, 2, 3], 4)]),
    "tree": (lambda: [TreeConv(3, max_depth=3), SequencePool()], [SEQUENCES, PARENTS]),
    "tree_coding": (lambda: [TreeCoding(bias_initializer="ones")], [SEQUENCES, PARENTS]),
    "tree_lstm": (lambda: [TreeLSTM(3)], [rows([300, 0, 600], 4), WIDE_AND_DEEP]),
    "tree_lstm_n_ary": (lambda: [TreeLSTM(3, branching=2)], [SEQUENCES, PARENTS]),
    "tree_lstm_cells": (
        lambda: [TreeLSTM(3, return_state=True), L.Subtract()],
        [SEQUENCES, PARENTS],
    ),
    "tree_parts": (lambda: [TreePool("three_way", top_fraction=0.3)], [SEQUENCES, PARENTS]),
    "tree_root": (lambda: [TreePool("root")], [tf.constant(normal(3, 4, 4)), EDGES]),
    "tree_parent": (lambda: [TreeParent()], [SEQUENCES, PARENTS]),
    "tree_ragged_edges": (
        lambda: [TreeConv(3)],
        [rows([3, 1, 4], 4), tf.RaggedTensor.from_tensor(EDGES, [2, 0, 3])],
    ),
    "tree_edges": (lambda: [TreeConv(3)], [tf.constant(normal(3, 4, 4)), EDGES]),
}


def exported(case, path):
    """Export the case's model. Returns its named inputs and expected outputs."""
    make, tensors = CASES[case]
    inputs = [
        keras.Input(
            x.shape[1:], dtype=x.dtype.name, ragged=isinstance(x, tf.RaggedTensor), name=name
        )
        for name, x in zip("ab", tensors, strict=False)
    ]
    y = start = inputs if len(inputs) > 1 else inputs[0]
    for layer in make():
        y = layer(y)
    model = keras.Model(start, y)
    with set_xla(True):
        tfops.export_saved_model(model, path)
    assert compiled_kernels(saved_graph(path)) == set()
    named = {
        k: v.numpy() for pair in zip("ab", tensors, strict=False) for k, v in plain(*pair).items()
    }
    return named, plain("output_0", model(tensors if len(tensors) > 1 else tensors[0]))


def to_litert(path, **options):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path), **options)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return Interpreter(model_content=converter.convert())


def to_onnx(path):
    loaded = tf.saved_model.load(path)
    signature = loaded.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    function = tf.function(lambda *x: signature(**dict(zip(specs, x, strict=True))))
    proto, _ = tf2onnx.convert.from_function(function, list(specs.values()), opset=18)
    return onnxruntime.InferenceSession(proto.SerializeToString())


# These add no op to the other cases.
REPEATS = ("to_ragged", "tree_parent", "tree_edges", "tree_ragged_edges", "up_cut")
# These are slow to convert.
SLOWEST = (
    "tree_lstm",
    "unnest",
    "grouped",
    "window_pool",
    "short_rows",
    "tree_coding",
    "tree_lstm_n_ary",
    "tree_lstm_cells",
    "pytorch",
    "up_longer",
    "tree_root",
    "conv_pool",
    "tree_parts",
    "up",
    "nest",
    "attention",
    "gather",
    "expand",
    "spectral_large",
    "to_padded",
    "conv_masked",
)


@pytest.fixture(autouse=True)
def _strict_onnx(monkeypatch):
    """Or tf2onnx copies the graph before each optimisation, to go back if that fails."""
    monkeypatch.setenv("TF2ONNX_CATCH_ERRORS", "FALSE")


@added(case=only(CASES, lambda case: case not in REPEATS + SLOWEST))
def test_litert_with_builtins_only_and_onnx(case, tmp_path):
    inputs, expected = exported(case, tmp_path)
    interpreter = to_litert(tmp_path)
    found = interpreter.get_signature_runner()(**inputs)
    for name, value in expected.items():
        assert_close(found[name], value)
    if case.startswith("shuffle"):
        assert max(len(tensor["shape"]) for tensor in interpreter.get_tensor_details()) == 4

    found = to_onnx(tmp_path).run(list(expected), inputs)
    for result, value in zip(found, expected.values(), strict=True):
        assert_close(result, np.asarray(value))


def test_the_padded_signature_in_litert(tmp_path):
    exported("positions", tmp_path)
    request = {name: x.numpy() for name, x in padded("a", SEQUENCES).items()}
    found = to_litert(tmp_path, signature_keys=["serving_padded"]).get_signature_runner()(**request)
    loaded = tf.saved_model.load(tmp_path)
    for name, value in padded("output_0", loaded.serve(SEQUENCES)).items():
        assert_close(found[name], value)


@added(target=["litert", "onnx"])
@pytest.mark.full
def test_a_graph_of_raw_ops_converts(target):
    filter, tree_filter = normal(3 * 64, 64) / 16, normal(64, 3, 2) / 16

    def run(values, splits, parents):
        x = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        x = tfops.raw.sequence_conv(x, filter, context_start=-1)
        return tfops.raw.ragged_tree_conv(x, x.with_values(parents), tree_filter).values

    specs = [
        tf.TensorSpec([None, 64], name="values"),
        tf.TensorSpec([None], "int64", "splits"),
        tf.TensorSpec([None], "int32", "parents"),
    ]
    function = tf.function(run, specs)
    with tfops.without_xla():
        if target == "onnx":
            proto, _ = tf2onnx.convert.from_function(function, specs, opset=18)
            session = onnxruntime.InferenceSession(proto.SerializeToString())
        else:
            concrete = function.get_concrete_function()
            converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
            runner = Interpreter(model_content=converter.convert()).get_signature_runner()
    for length in (7, 600):
        inputs = {
            "values": normal(length, 64),
            "splits": np.array([0, length]),
            "parents": (np.arange(length, dtype="int32") - 1) // 2,
        }
        [found] = session.run(None, inputs) if target == "onnx" else runner(**inputs).values()
        assert_close(found, run(**inputs))


@pytest.mark.full
def test_a_model_that_always_trains_converts_to_litert_without_xla(tmp_path):
    x, inner = keras.Input((3, 4)), [SequenceConv(2, 2), SequencePool(), SpectralNorm(L.Dense(3))]
    model = keras.Model(x, keras.Sequential(inner, trainable=False)(x, training=True))
    model.trainable = False
    model.export(tmp_path, verbose=False)
    with pytest.raises(Exception, match="SegmentMax"):
        to_litert(tmp_path)
    with tfops.without_xla():
        model.export(tmp_path, verbose=False)
    runner, batch = to_litert(tmp_path).get_signature_runner(), normal(2, 3, 4)
    [found] = runner(**dict.fromkeys(runner.get_input_details(), batch)).values()
    assert_close(found, model(batch))


def test_keras_s_own_export_of_a_mean_converts(tmp_path):
    """It has TensorFlow's sorted sum, which in LiteRT can't skip an empty row."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    model = keras.Model(ids, SequencePool("mean")(L.Embedding(5, 4, mask_zero=True)(ids)))
    model.export(tmp_path, verbose=False)
    batch = np.tile(IDS, [1, 50])
    assert_close(to_litert(tmp_path).get_signature_runner()(ids=batch)["output_0"], model(batch))
    assert_close(to_onnx(tmp_path).run(None, {"ids": batch})[0], model(batch))


def test_a_request_with_no_steps_runs_in_onnx(tmp_path):
    exported("steps", tmp_path)
    request = {"a_values": np.zeros([0, 4], "float32"), "a_row_splits": np.zeros(3, "int64")}
    assert_close(to_onnx(tmp_path).run(None, request)[0], np.zeros([2, 2, 2]), 0)


@pytest.mark.full
def test_layer_normalization_converts_to_builtins_only_inside_per_step(tmp_path):
    def convert(layer):
        x = keras.Input((None, 4), ragged=True)
        tfops.export_saved_model(keras.Model(x, layer(x)), tmp_path)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        return converter.convert()

    assert convert(PerStep(L.LayerNormalization()))
    with pytest.raises(Exception, match="RaggedRange"):
        convert(L.LayerNormalization())


@pytest.mark.parametrize(
    ("case", "bad"),
    [("softmax", {"a_row_splits": [0, 4, 3, 7]}), ("gather", {"b_values": [9] * 7})],
    ids=["splits", "index"],
)
def test_a_converted_model_fails_on_bad_values(case, bad, tmp_path):
    inputs, expected = exported(case, tmp_path)
    inputs |= {name: np.array(x, inputs[name].dtype) for name, x in bad.items()}
    with pytest.raises(RuntimeError, match="out of bounds"):
        to_litert(tmp_path).get_signature_runner()(**inputs)
    with pytest.raises(Exception, match="invalid index"):
        to_onnx(tmp_path).run(list(expected), inputs)
