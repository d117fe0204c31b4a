"""Each model of the example trains, reloads and serves."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from examples.architectures import MODELS, document_cnn, lstm_tagger
from tests.axes import added
from tests.helpers import assert_close, plain

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.filterwarnings("ignore:Layer .flatten.*does not support masking"),
]

WORDS = tf.ragged.constant([[4, 1, 7, 2, 2, 5, 1, 3, 6], [], [3, 9], [8]])
UNSEEN = tf.ragged.constant([[], [5] * 20, [1, 2, 3], [], [6]])


def given(make, words):
    if make is document_cnn:
        return tf.RaggedTensor.from_row_splits(words, np.array([0, 2, 2, 3, words.shape[0]]))
    return words


@added(make=MODELS)
@pytest.mark.slow
def test_a_model_is_made_of_layers_alone_and_keeps_its_rows_apart(make):
    model = make(10, 3)
    kinds = {type(layer).__module__.split(".")[0] for layer in model.operations}
    assert kinds == {"keras", "tfops"}
    assert all(isinstance(x, keras.Layer) for x in model.operations)
    assert not any(isinstance(x, keras.layers.Lambda) for x in model.layers)
    tfops.check_rows(model, given(make, WORDS))


@added(make=MODELS)
@pytest.mark.full
@pytest.mark.slow
def test_a_model_trains_reloads_and_serves(make, tmp_path):
    model, loss = make(10, 3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", tfops.PerStepLoss(loss) if make is lstm_tagger else loss)
    labels = WORDS % 3 if make is lstm_tagger else np.array([0, 1, 2, 2])
    batches = tf.data.Dataset.from_tensors((given(make, WORDS), labels)).repeat(40)
    losses = model.fit(batches, epochs=2, shuffle=False, verbose=0).history["loss"]
    assert losses[1] < 0.8 * losses[0]

    unseen, path = given(make, UNSEEN), tmp_path / "model.keras"
    expected = model(unseen)
    model.save(path)
    assert_close(keras.saving.load_model(path)(unseen), expected, 0)
    tfops.export_saved_model(model, tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    served = loaded.signatures["serving_default"](**plain("words", unseen))
    for name, value in plain("output_0", expected).items():
        assert_close(served[name], value)
