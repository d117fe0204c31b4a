import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.axes import added, only
from tests.helpers import assert_close, normal, rows
from tfops import PerStepLoss, PerStepMetric
from tfops.layers import PerStep, SequenceConv

pytestmark = pytest.mark.usefixtures("op_by_op")

LABELS = tf.ragged.constant([[0, 2, 1], [], [1]])
LOGITS = rows([3, 0, 1], 3)
EACH = tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS.values, LOGITS.values).numpy()


def crossentropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


@pytest.mark.parametrize(
    ("weights", "flat"),
    [
        (None, 1),
        (2.0, 2),
        (np.array([2.0, 9.0, 3.0]), [2, 2, 2, 3]),
        (LABELS.with_values([1.0, 0.0, 2.0, 4.0]), [1, 0, 2, 4]),
    ],
)
def test_sample_weights(weights, flat):
    assert_close(PerStepLoss(crossentropy())(LABELS, LOGITS, weights), np.mean(EACH * flat))
    metric = PerStepMetric(keras.metrics.SparseCategoricalCrossentropy(from_logits=True))
    assert_close(metric(LABELS, LOGITS, weights), np.average(EACH, weights=np.ones(4) * flat))
    metric.reset_state()
    assert float(metric.result()) == 0


def test_reductions():
    assert_close(PerStepLoss(crossentropy(reduction="sum"))(LABELS, LOGITS), EACH.sum())
    assert_close(PerStepLoss(crossentropy(reduction=None))(LABELS, LOGITS), EACH)
    assert_close(PerStepLoss(crossentropy())(LABELS[1:2], LOGITS[1:2]), 0.0)


def test_single_values_and_nested_rows():
    y = tf.ragged.constant([[[1.0, 2.0], []], [[3.0]]])
    assert_close(PerStepLoss("mae")(y, 2 * y, np.array([1.0, 3.0])), 4.0)


def test_padded_predictions_use_their_mask():
    padded = keras.layers.Masking()(LOGITS.to_tensor())
    assert_close(PerStepLoss(crossentropy())(LABELS.to_tensor(-1), padded), EACH.mean())


@pytest.mark.parametrize(
    ("labels", "scores"),
    [
        ([0, 1, 1], [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]),
        ([[1.0, 0.0], [0.0, 1.0], [0.0, 1.0]], [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]),
        ([0, 1, 1], [[0.1], [0.2], [0.7]]),
    ],
)
def test_accuracy_picks_its_kind(labels, scores):
    labels, scores = (tf.RaggedTensor.from_row_lengths(x, [2, 1]) for x in (labels, scores))
    assert_close(PerStepMetric("accuracy")(labels, scores), 2 / 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((tf.ragged.constant([[0, 2], [1], [1]]), LOGITS), r"`y_true` must have the rows.*0 2 3 4"),
        ((LABELS[:2], LOGITS), r"`y_true` must have the rows"),
        ((LABELS.to_tensor(), LOGITS), r"`y_true`.*dense shape"),
        ((LABELS, LOGITS, np.ones(4)), r"`sample_weight`.*4 for 3 rows"),
    ],
)
def test_rows_must_match(arguments, message):
    for function in (PerStepLoss(crossentropy()), PerStepMetric("accuracy")):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
            function(*arguments)


@added(padded=only([True, False], bool))  # the example's tagger is ragged
@pytest.mark.slow
def test_a_tagger_trains_saves_and_resumes(padded, tmp_path):
    lengths = np.arange(40) % 7
    ids = tf.RaggedTensor.from_row_lengths(1 + (normal(lengths.sum()) * 9).astype(int) % 4, lengths)
    tags = ids % 2
    if padded:
        ids, tags = ids.to_tensor(), tags.to_tensor(-1)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=not padded),
            keras.layers.Embedding(5, 8, mask_zero=padded),
            SequenceConv(8, 3, activation="relu", activity_regularizer=keras.regularizers.L2(1e-5)),
            PerStep(keras.layers.Dropout(0.1)),
            PerStep(keras.layers.Dense(2, activation="softmax")),
        ]
    )
    metrics = [
        PerStepMetric("accuracy"),
        PerStepMetric(keras.metrics.SparseCategoricalCrossentropy()),
    ]
    model.compile(
        keras.optimizers.Adam(0.03), PerStepLoss("sparse_categorical_crossentropy"), metrics=metrics
    )
    model.fit(ids, tags, batch_size=16, epochs=10, verbose=0)
    scores = model.evaluate(ids, tags, verbose=0, return_dict=True)
    assert scores["accuracy"] == 1

    model.save(tmp_path / "tagger.keras")
    copy = keras.saving.load_model(tmp_path / "tagger.keras")
    assert copy.evaluate(ids, tags, verbose=0, return_dict=True) == pytest.approx(scores)
    assert_close(copy.predict(ids, batch_size=16, verbose=0), model(ids))


def constant_tagger(loss, **options):
    layers = [keras.Input((None, 1)), PerStep(keras.layers.Dense(2, kernel_initializer="zeros"))]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    return model


X, TAGS = np.ones((1, 2, 1)), np.array([[0, 1]])


def test_class_weights_apply_to_steps_and_are_saved(tmp_path):
    model = constant_tagger(PerStepLoss(crossentropy(), class_weight={1: 10}))
    assert_close(model.fit(X, TAGS, verbose=0).history["loss"], [5.5 * np.log(2)])
    model.save(tmp_path / "model.keras")
    copy = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(copy.evaluate(X, TAGS, verbose=0), 5.5 * np.log(2))


def test_class_weights_with_one_hot_and_binary_labels_and_sample_weights():
    weights, expected = {2: 3.0, 0: 0.5, 7: 9.0}, EACH * [0.5, 3, 1, 1]
    loss = PerStepLoss(crossentropy(), class_weight=weights)
    assert_close(loss(LABELS, LOGITS, np.array([2, 9, 3])), np.mean(expected * [2, 2, 2, 3]))
    assert_close(loss(LABELS, LOGITS, 2.0), 2 * expected.mean())
    loss = PerStepLoss(keras.losses.CategoricalCrossentropy(True), class_weight=weights)
    assert_close(loss(tf.one_hot(LABELS, 3), LOGITS), expected.mean())
    y = tf.ragged.constant([[0.0, 1.0]])
    assert_close(PerStepLoss("mae", class_weight={1: 5})(y, y + 1), 3.0)


@pytest.mark.parametrize(
    ("given", "error"), [([1, 2], TypeError), ({"a": 1}, TypeError), ({0: -1}, ValueError)]
)
def test_bad_class_weights(given, error):
    with pytest.raises(error, match="`class_weight"):
        PerStepLoss("mse", class_weight=given)


@pytest.mark.parametrize("dataset", [False, True])
def test_the_class_weight_of_fit_is_refused_and_its_sample_weight_is_not(dataset):
    model = constant_tagger(PerStepLoss(crossentropy()))
    data = [tf.data.Dataset.from_tensors((X, TAGS))] if dataset else [X, TAGS]
    with pytest.raises(ValueError, match=r"`class_weight` of `fit`.*pass it to `PerStepLoss`"):
        model.fit(*data, class_weight={0: 1, 1: 10}, shuffle=False, verbose=0)
    with pytest.raises(ValueError, match="`class_weight` of `fit`"):
        model.train_on_batch(X, TAGS, class_weight={0: 1, 1: 10})
    history = model.fit(X, TAGS, sample_weight=np.array([3.0]), verbose=0).history
    assert_close(history["loss"], [3 * np.log(2)])


@pytest.mark.parametrize(
    ("metric", "name", "rises"),
    [("accuracy", "accuracy", True), (keras.metrics.MeanAbsoluteError(name="off"), "off", False)],
)
@pytest.mark.slow
def test_callbacks_know_which_way_a_metric_improves(metric, name, rises, tmp_path):
    model = constant_tagger(PerStepLoss("mse"), metrics=[PerStepMetric(metric)])
    options = {"monitor": f"val_{name}", "save_best_only": True}
    callback = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", **options)
    y = np.ones((1, 2, 2))
    model.fit(X, y, validation_data=(X, y), callbacks=[callback], verbose=0)
    assert bool(callback.monitor_op(1, 0)) == rises
    assert (tmp_path / "best.keras").exists()


def test_lambdas_train():
    def _own(a, b):
        return a - b

    metrics = [PerStepMetric(lambda a, b: 2 * (a - b)), PerStepMetric(_own)]
    model = constant_tagger(PerStepLoss(lambda a, b: tf.abs(a - b)), metrics=metrics)
    history = model.fit(X, np.ones((1, 2, 2)), verbose=0).history
    assert sorted(x[0] for x in history.values()) == [1, 1, 2]
