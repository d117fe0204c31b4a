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


def stream(run, model, pieces):
    """The joined outputs of an export, or of any function with its signature."""
    shapes = {x.name: x.shape[1:] for x in model.inputs if x.name != "frames"}
    states, outputs = {name: np.zeros((3, *shape), "float32") for name, shape in shapes.items()}, []
    for piece in pieces:
        found = run(**{k: v.numpy() for k, v in plain("frames", piece).items()}, **states)
        parts = (np.array(found[f"outputs_{part}"]) for part in ("values", "row_splits"))
        outputs.append(tf.RaggedTensor.from_row_splits(*parts))
        states = {name: np.array(found[f"new_{name}"]) for name in states}
        # A request holds nothing else, so its cost can't depend on the history.
        assert {name: x.shape[1:] for name, x in states.items()} == shapes
    return tf.concat(outputs, 1)


LENGTHS = np.array([[1, 0, 9], [0, 0, 2], [12, 3, 0], [1, 1, 1]])


@pytest.mark.full
def test_a_stream_in_uneven_pieces_equals_one_whole_call_in_each_format(tmp_path):
    model, pieces = speech.streaming(2), [rows(n, 2, seed=i) for i, n in enumerate(LENGTHS)]
    zeros = {f"state_{i}": tf.zeros([3, 2 * d, 2]) for i, d in enumerate((1, 2, 4))}
    whole = model({"frames": tf.concat(pieces, 1), **zeros})["outputs"]
    tfops.export_saved_model(model, tmp_path)
    for run in runners(tmp_path):
        assert_close(stream(run, model, pieces), whole)


@pytest.mark.full
def test_a_codec_in_pieces_equals_the_whole_in_each_format(tmp_path):
    (whole, model), pieces = (
        speech.codec(),
        [rows(40 * n, 1, seed=i) for i, n in enumerate(LENGTHS)],
    )
    for weight in model.weights:
        weight.assign(weight + 0.1 * normal(*weight.shape))
    tfops.export_saved_model(model, tmp_path)
    for run in runners(tmp_path):
        assert_close(stream(run, model, pieces), whole(tf.concat(pieces, 1)))
        with pytest.raises(Exception, match=r"multiple of the stride, 5|(?i:gather_?nd)"):
            stream(run, model, [rows([40, 48, 0], 1)])


def test_the_codec_gives_a_whole_clip_its_length():
    assert speech.codec()[0](rows([11, 0, 81], 1)).row_lengths().numpy().tolist() == [11, 0, 81]


def test_the_tagger_pools_pieces_into_words():
    encoder = L.Embedding(9, 8)
    model = speech.word_tagger(encoder, 3)
    pieces = tf.constant([[8, 1, 2, 3, 8, 0], [8, 4, 5, 6, 7, 8]])
    word_ids = tf.constant([[-1, 0, 0, 1, -1, -1], [-1, 0, 1, 1, 2, -1]])
    inputs = (pieces, word_ids, tf.ragged.range([3, 3]))
    tags = tf.ragged.constant([[0, 1, 1], [2, 0, 1]])
    words = [[[1, 2], [3], []], [[4], [5, 6], [7]]]
    table, dense = encoder.embeddings.numpy(), model.layers[-1].layer
    expected = [dense(np.stack([table[x].sum(0) / max(len(x), 1) for x in row])) for row in words]
    assert_close(model(list(inputs)), expected)
    loss = tfops.PerStepLoss(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.compile(keras.optimizers.Adam(0.1), loss)
    data = tf.data.Dataset.from_tensors((inputs, tags)).repeat(30)
    model.fit(data, shuffle=False, verbose=0)
    assert tf.ragged.map_flat_values(tf.argmax, model(list(inputs)), 1).to_list() == tags.to_list()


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


@pytest.mark.full  # the manual's page trains and decodes too
def test_ctc_trains_with_fit_and_decodes_new_utterances():
    model = speech.recogniser(5, 4)
    model.compile(keras.optimizers.Adam(0.01), tfops.CTCLoss())
    data = tf.data.Dataset.from_tensors(utterances(0, 64)).repeat(150)
    model.fit(data, shuffle=False, verbose=0)
    frames, labels = utterances(1, 20)
    found = speech.ctc_decode(model(frames)).to_list()
    assert sum(a == b for a, b in zip(found, labels.to_list(), strict=True)) >= 18
