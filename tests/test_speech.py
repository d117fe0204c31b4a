"""The models of `examples/speech.py`."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
from keras import layers as L

import tfops
from examples import speech
from tests.helpers import as_list, assert_close, normal, plain, rows
from tests.test_convert import to_litert

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Statistics for quantized inputs"),
]


def test_the_u_net_equals_its_keras_twin_on_each_row():
    model, x, widths = speech.u_net(3, (4, 8, 8)), rows([13, 0, 1, 8, 22], 3), (4, 8, 8)
    down = [(L.Conv1D(n, 3, 2, "same", activation="gelu"), L.GroupNormalization(4)) for n in widths]
    up = [L.Conv1DTranspose(n, 4, 2, "same", activation="gelu") for n in widths[::-1]]
    last = L.Conv1D(3, 1)

    def twin(y):
        skips = []
        for conv, norm in down:
            skips.append(y)
            y = norm(conv(y))
        for conv, skip in zip(up, skips[::-1], strict=True):
            y = tf.concat([conv(y)[:, : skip.shape[1]], skip], 2)
        return last(y)

    twin(x[0][None])
    theirs = [w for layer in (*sum(down, ()), *up, last) for w in layer.weights]
    for ours, weight in zip(model.weights, theirs, strict=True):
        weight.assign(weight + 0.1 * normal(*weight.shape))
        ours.assign(weight)
    assert_close(model(x), [twin(row[None])[0] if len(row) else row for row in as_list(x)], 1e-4)


def runners(path):
    loaded = tf.saved_model.load(path)
    signature = loaded.signatures["serving_default"]
    specs, names = signature.structured_input_signature[1], list(signature.structured_outputs)
    function = tf.function(lambda *x: signature(**dict(zip(specs, x, strict=True))))
    proto, _ = tf2onnx.convert.from_function(function, list(specs.values()), opset=18)
    session, lite = onnxruntime.InferenceSession(proto.SerializeToString()), to_litert(path)
    yield lambda **request: loaded.signatures["serving_default"](**request)
    yield lite.get_signature_runner()
    yield lambda **request: dict(zip(names, session.run(names, request), strict=True))


@pytest.mark.full
def test_a_stream_in_uneven_pieces_equals_one_whole_call_in_each_format(tmp_path):
    model = speech.streaming(2)
    pieces = [rows(n, 2, seed=i) for i, n in enumerate([[1, 0, 9], [0, 0, 2], [12, 3, 0], [1] * 3])]
    zeros = {f"state_{i}": np.zeros((3, 2 * d, 2), "float32") for i, d in enumerate((1, 2, 4))}
    whole = model({"frames": tf.concat(pieces, 1), **tf.nest.map_structure(tf.constant, zeros)})
    tfops.export_saved_model(model, tmp_path)
    for run in runners(tmp_path):
        states, outputs = zeros, []
        for piece in pieces:
            found = run(**{k: v.numpy() for k, v in plain("frames", piece).items()}, **states)
            outputs.append(piece.with_values(np.array(found["outputs_values"])))
            states = {name: np.array(found[f"new_{name}"]) for name in zeros}
            # A request holds nothing else, so its cost can't depend on the history.
            assert [x.shape for x in states.values()] == [x.shape for x in zeros.values()]
        assert_close(tf.concat(outputs, 1), whole["outputs"])
        assert_close(states["state_2"], whole["new_state_2"])


def test_the_tagger_pools_pieces_into_words():
    encoder = L.Embedding(9, 8)
    model = speech.word_tagger(encoder, 3)
    pieces = np.array([[8, 1, 2, 3, 8, 0], [8, 4, 5, 6, 7, 8]])
    word_ids = np.array([[-1, 0, 0, 1, -1, -1], [-1, 0, 1, 1, 2, -1]])
    tags = tf.ragged.constant([[0, 1], [2, 0, 1]])
    words = [[[1, 2], [3]], [[4], [5, 6], [7]]]
    table, dense = encoder.embeddings.numpy(), model.layers[-1].layer
    expected = [dense(np.stack([table[word].mean(0) for word in row])) for row in words]
    assert_close(model([pieces, word_ids]), expected)
    loss = tfops.PerStepLoss(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.compile(keras.optimizers.Adam(0.1), loss)
    data = tf.data.Dataset.from_tensors(((pieces, word_ids), tags)).repeat(30)
    model.fit(data, shuffle=False, verbose=0)
    assert (
        tf.ragged.map_flat_values(tf.argmax, model([pieces, word_ids]), 1).to_list()
        == tags.to_list()
    )


def utterances(seed, count):
    """Each of 4 letters sounds for 4 to 7 frames, and then there is silence."""
    rng = np.random.default_rng(seed)
    labels = [rng.integers(0, 4, rng.integers(0, 5)).tolist() for _ in range(count)]
    sounds = [
        [y for x in row for y in [x] * rng.integers(4, 8) + [4] * 3] + [4] * 2 for row in labels
    ]
    frames = tf.one_hot(tf.ragged.constant(sounds), 5)
    return frames + 0.1 * frames.with_values(normal(*frames.values.shape)), tf.ragged.constant(
        labels
    )


def test_ctc_trains_with_fit_and_decodes_new_utterances():
    model = speech.recogniser(5, 4)
    model.compile(keras.optimizers.Adam(0.01), speech.ctc_loss)
    data = tf.data.Dataset.from_tensors(utterances(0, 64)).repeat(150)
    model.fit(data, shuffle=False, verbose=0)
    frames, labels = utterances(1, 20)
    found = speech.ctc_decode(model(frames)).to_list()
    assert sum(a == b for a, b in zip(found, labels.to_list(), strict=True)) >= 18
