"""Each model of the example trains, reloads and serves."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from examples.architectures import MODELS, document_cnn, lstm_tagger
from tests.helpers import assert_close, plain, serve_without_tfops

WORDS = tf.ragged.constant([[4, 1, 7, 2, 2, 5, 1, 3, 6], [], [3, 9], [8]])
UNSEEN = tf.ragged.constant([[], [5] * 20, [1, 2, 3], [], [6]])


def given(make, words):
    if make is document_cnn:
        return tf.RaggedTensor.from_row_splits(words, np.array([0, 2, 2, 3, words.shape[0]]))
    return words


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For each model: itself, its losses, its files, and what its export answered."""
    keras.utils.set_random_seed(0)
    directory, found, jobs = tmp_path_factory.mktemp("models"), {}, []
    for make in MODELS:
        model, loss = make(10, 3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", tfops.PerStepLoss(loss) if make is lstm_tagger else loss)
        labels = WORDS % 3 if make is lstm_tagger else np.array([0, 1, 2, 2])
        batches = tf.data.Dataset.from_tensors((given(make, WORDS), labels)).repeat(40)
        losses = model.fit(batches, epochs=2, shuffle=False, verbose=0).history["loss"]
        path = directory / make.__name__
        model.save(path.with_suffix(".keras"))
        tfops.export_saved_model(model, path)
        found[make] = (model, losses, path.with_suffix(".keras"))
        jobs.append((path, plain("words", given(make, UNSEEN))))
    served = serve_without_tfops(jobs, directory)
    return {make: (*found[make], answer) for make, answer in zip(MODELS, served, strict=True)}


@pytest.mark.slow
def test_every_model_trains_reloads_and_serves(trained):
    for make, (model, losses, path, served) in trained.items():
        kinds = {type(layer).__module__.split(".")[0] for layer in model.operations}
        assert kinds == {"keras", "tfops"}
        assert all(isinstance(x, keras.Layer) for x in model.operations)
        assert not any(isinstance(x, keras.layers.Lambda) for x in model.layers)
        assert losses[1] < 0.8 * losses[0], make
        expected = model(given(make, UNSEEN))
        assert_close(keras.saving.load_model(path)(given(make, UNSEEN)), expected, 0)
        for name, value in plain("output_0", expected).items():
            assert_close(served[name], value)
