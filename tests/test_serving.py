"""Exports on a stock server, which has XLA turned off, batches by rows, and speaks REST."""

import logging
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.axes import only
from tests.conformance.layers import PARENTS, SAMPLES
from tests.helpers import (
    assert_close,
    compiled_kernels,
    normal,
    padded,
    plain,
    rows,
    saved_graph,
    serve_without_tfops,
    set_xla,
)
from tfops import export_saved_model
from tfops.layers import SequenceConv, SequencePool, ShuffleChannel, SpectralNorm, TreeConv

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("op_by_op")]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="calls into a Linux library")
IDS = tf.constant([[1, 2, 3, 0], [0, 0, 0, 0], [0, 4, 1, 2]])


def masked_model():
    layers = [L.Embedding(5, 64, mask_zero=True), SequenceConv(64, 3), ShuffleChannel(2)]
    layers += [SequencePool(), SpectralNorm(L.Dense(2))]
    return keras.Sequential([keras.Input((None,), dtype="int32", name="x"), *layers])


def tree_model():
    x = keras.Input((None, 4), ragged=True, name="x")
    parents = keras.Input((None,), dtype="int32", ragged=True, name="parents")
    y = SpectralNorm(SequenceConv(4, 2, strides=2))(TreeConv(4, max_depth=3)([x, parents]))
    return keras.Model([x, parents], {"steps": y, "pooled": SequencePool()(ShuffleChannel(2)(y))})


def named(form, tensors):
    return {k: v for pair in tensors.items() for k, v in form(*pair).items()}


def check_on_a_server(cases, directory, signature):
    """Each case is a path, and named inputs and outputs."""
    answers = serve_without_tfops(
        [case[:2] for case in cases], directory, signature, "serve_as_a_server.py"
    )
    for found, (path, _, expected) in zip(answers, cases, strict=True):
        assert compiled_kernels(saved_graph(path)) == set()
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert_close(found[name], value)


@on_linux
@pytest.mark.slow
def test_every_kind_of_export_runs_with_xla_disabled(tmp_path, request):
    """`test_convert.py` exports each op, so by default this takes each form of input and state."""
    forms = ("conv", "conv_padded", "pool_nested", "per_step", "spectral_gru", "spectral_operator")
    cases = {plain: [], padded: []}
    for sample in (x for x in SAMPLES if x.name in forms or request.config.getoption("--full")):
        model, path, x = sample.model(), tmp_path / sample.name, sample.x
        inputs, outputs = sample.named_inputs(), {"output_0": model(sample.inputs())}
        with set_xla(True):
            export_saved_model(model, path)
        levels = max(getattr(y, "ragged_rank", 0) for y in (x, *outputs.values()))
        for form in [plain, padded] if levels == 1 else [plain]:
            cases[form].append((path, named(form, inputs), named(form, outputs)))
        if not isinstance(x, tf.RaggedTensor):
            model.export(path / "keras", verbose=False)
            cases[plain].append((path / "keras", *cases[plain][-1][1:]))
    model = masked_model()
    model.compile("sgd", "mse")
    model.fit(IDS, normal(3, 2), verbose=0)  # which compiles kernels
    model.export(tmp_path / "masked", verbose=False)
    cases[plain].append((tmp_path / "masked", {"x": IDS}, {"output_0": model(IDS)}))
    check_on_a_server(cases[plain], tmp_path, "serving_default")
    check_on_a_server(cases[padded], tmp_path, "serving_padded")


@on_linux
@pytest.mark.slow
@pytest.mark.full
def test_a_compiled_export_runs_only_where_xla_is_allowed(tmp_path):
    model = masked_model()
    export_saved_model(model, tmp_path, jit_compile=True)
    assert compiled_kernels(saved_graph(tmp_path)) >= {"conv", "shuffle", "hits", "normalise"}
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(IDS), model(IDS))
    with pytest.raises(AssertionError, match="XLA compilation disabled"):
        serve_without_tfops([(tmp_path, {"x": IDS})], tmp_path, script="serve_as_a_server.py")


@pytest.mark.usefixtures("gpu")
@pytest.mark.slow
def test_keras_exports_nothing_compiled_from_a_gpu_either(tmp_path):
    masked_model().export(tmp_path, verbose=False)
    assert compiled_kernels(saved_graph(tmp_path)) == set()


@pytest.mark.parametrize("way", only(["tfops", "compiled", "keras"], lambda way: way == "tfops"))
@pytest.mark.slow
def test_loading_is_silent_and_fine_tuning_is_right(way, tmp_path, caplog):
    def gradients(call, variables):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(call(IDS)))
        return map(tf.convert_to_tensor, tape.gradient(loss, list(variables)))

    model = masked_model()
    if way == "keras":
        model.export(tmp_path, verbose=False)
    else:
        export_saved_model(model, tmp_path, jit_compile=way == "compiled")
    with caplog.at_level(logging.WARNING):
        loaded = tf.saved_model.load(tmp_path)
        found = gradients(loaded.serve, loaded.trainable_variables)
    assert caplog.messages == []
    for pair in zip(found, gradients(model, model.trainable_variables), strict=True):
        assert_close(*pair)


@pytest.mark.slow
@pytest.mark.full
def test_a_loaded_export_runs_inside_a_callers_xla(tmp_path):
    model, batch = tree_model(), [rows([3, 0, 4], 4), PARENTS]
    export_saved_model(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    found = tf.function(lambda x: loaded.serve(x)["pooled"], jit_compile=True)(batch)
    assert_close(found, model(batch)["pooled"])


@pytest.mark.slow
def test_padded_requests_can_be_joined_and_their_lengths_are_checked(tmp_path):
    model, x = tree_model(), rows([3, 0, 4], 4)
    export_saved_model(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    serve = loaded.signatures["serving_padded"]
    request = named(padded, {"x": x, "parents": PARENTS})
    request["x"] = x.to_tensor(np.nan, [3, 6, 4])  # wider than it need be, and not with zeros
    expected = named(padded, model([x, PARENTS]))
    found = serve(**{name: tf.concat([value] * 2, 0) for name, value in request.items()})
    assert found.keys() == {"steps", "steps_lengths", "pooled"}
    for name, value in found.items():
        assert_close(value, tf.concat([expected[name]] * 2, 0))
    assert serve(**{name: value[:0] for name, value in request.items()})["pooled"].shape == (0, 4)
    for lengths in ([3, 0], [3, -1, 4], [3, 0, 7], [3, 0, 4, 0]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="`x_lengths` must have a length"):
            serve(**{**request, "x_lengths": tf.constant(lengths)})


@pytest.mark.parametrize("name", ["shuffle", "pool_nested"])
@pytest.mark.slow
def test_dense_and_nested_models_have_no_padded_signature(name, tmp_path):
    export_saved_model(next(x for x in SAMPLES if x.name == name).model(), tmp_path)
    assert list(tf.saved_model.load(tmp_path).signatures) == ["serving_default"]


def test_an_input_named_like_the_lengths_still_exports(tmp_path):
    x, extra = keras.Input((None, 2), ragged=True, name="x"), keras.Input((2,), name="x_lengths")
    with pytest.warns(UserWarning, match=r"no `serving_padded`.*\['x_lengths'\]"):
        export_saved_model(keras.Model([x, extra], SequencePool()(x) + extra), tmp_path)
    assert list(tf.saved_model.load(tmp_path).signatures) == ["serving_default"]


def test_jit_compile_must_be_a_bool(tmp_path):
    with pytest.raises(TypeError, match=r"`jit_compile` must be True or False.*'auto'"):
        export_saved_model(masked_model(), tmp_path, jit_compile="auto")


def test_a_ragged_output_of_unknown_rank_still_exports(tmp_path):
    class Squeezing(keras.Model):
        def call(self, x):
            return tf.ragged.map_flat_values(tf.squeeze, x)

    model = Squeezing()
    model(rows([1, 2], 1))
    export_saved_model(model, tmp_path)
    assert list(tf.saved_model.load(tmp_path).signatures) == ["serving_default"]
