"""CTCLoss."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests import references
from tests.helpers import as_list, as_under_xla, assert_close, differences, normal, rows
from tfops import layers as L
from tfops._keras.private import with_mask

pytestmark = pytest.mark.usefixtures("op_by_op")
# Equal labels, no labels, no frames, no frame to spare, and a row that starts as the last one ends.
LABELS = [[0, 0], [], [], [1, 0, 1], [1, 1, 0]]
LOGITS = rows([5, 3, 0, 3, 5], 3, dtype="float64")
RAGGED = tf.ragged.constant(LABELS)
each_row = tfops.CTCLoss(reduction=None, dtype="float64")


def over_every_path(values, labels=LABELS, blank=2):
    pairs = zip(labels, as_list(LOGITS.with_values(values)), strict=True)
    return np.array([references.ctc_loss(*pair, blank) for pair in pairs])


def with_gradient(labels, logits, loss=each_row):
    with tf.GradientTape() as tape:
        tape.watch(logits.values)
        found = loss(labels, logits)
        total = tf.reduce_sum(tf.sin(found))
    return found, logits.with_values(tape.gradient(total, logits.values))


def uncompiled(function):
    return function


WAYS = [
    pytest.param(uncompiled, id="eager"),
    pytest.param(tf.function, id="graph"),
    pytest.param(tfops.jit, id="jit", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients_equal_a_sum_over_every_path(way, monkeypatch):
    monkeypatch.undo()  # so that `tfops.jit` compiles
    found, gradient = way(with_gradient)(RAGGED, LOGITS)
    expected = over_every_path(LOGITS.values)
    assert_close(found, expected, 1e-12)
    jacobian = differences(over_every_path, LOGITS.values.numpy())
    assert_close(gradient.values, np.tensordot(np.cos(expected), jacobian, 1), 1e-7)


def test_second_derivatives():
    direction = normal(*LOGITS.values.shape, seed=1, dtype="float64")
    with tf.GradientTape() as tape:
        tape.watch(LOGITS.values)
        along = tf.reduce_sum(with_gradient(RAGGED, LOGITS)[1].values * direction)
    more, less = (
        with_gradient(RAGGED, LOGITS + LOGITS.with_values(x * direction))[1] for x in (1e-6, -1e-6)
    )
    assert_close(tape.gradient(along, LOGITS.values), (more - less).values / 2e-6, 1e-6)


@pytest.mark.parametrize("blank", [0, 1, -2])
def test_any_class_can_be_the_blank(blank):
    labels = [[x + (x >= blank % 3) for x in row] for row in LABELS]
    loss = tfops.CTCLoss(blank, None, dtype="float64")
    assert_close(
        loss(tf.ragged.constant(labels), LOGITS), over_every_path(LOGITS.values, labels, blank % 3)
    )


@pytest.mark.parametrize("labels", [tf.ragged.constant([[]] * 5), np.zeros((5, 0), int)], ids=type)
def test_a_batch_with_no_labels(labels):
    assert_close(each_row(labels, LOGITS), over_every_path(LOGITS.values, [[]] * 5), 1e-12)


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_a_batch_with_no_frames(lengths):
    labels = tf.RaggedTensor.from_row_lengths(np.zeros(0, int), np.array(lengths, int))
    found, gradient = with_gradient(labels, rows(lengths, 3), tfops.CTCLoss())
    assert (found.shape, float(found), gradient.values.shape) == ((), 0, (0, 3))


@pytest.mark.parametrize(
    "labels",
    [
        RAGGED.to_tensor(-1),
        RAGGED.to_tensor(2),
        with_mask(RAGGED.to_tensor(), tf.sequence_mask(RAGGED.row_lengths())),
        keras.utils.pad_sequences(LABELS, 4, "float32", "pre", value=2),
    ],
    ids=["minus_one", "blank", "masked", "floats_at_the_back"],
)
@pytest.mark.parametrize("under_xla", [False, True])
def test_padded_labels_and_masked_logits(labels, under_xla):
    mask = tf.sequence_mask(LOGITS.row_lengths(), 6)[:, ::-1]
    padded = tf.tensor_scatter_nd_update(np.full((5, 6, 3), np.nan), tf.where(mask), LOGITS.values)
    with as_under_xla(under_xla), tf.GradientTape() as tape:
        tape.watch(padded)
        found = each_row(labels, with_mask(tf.identity(padded), mask))
        total = tf.reduce_sum(tf.sin(found))
    gradient, expected = tape.gradient(total, padded), with_gradient(RAGGED, LOGITS)
    assert_close(found, expected[0], 1e-12)
    assert_close(gradient[mask], expected[1].values, 1e-12)
    assert not gradient[~mask].numpy().any()


def test_a_mask_on_whole_rows_of_labels_is_refused():
    labels = keras.layers.Masking(-1.0)(tf.constant([[0.0, 1.0], [-1.0, -1.0]]))
    with pytest.raises(ValueError, match=r"mask of `y_true` must have.*shape \(2,\)"):
        each_row(labels, LOGITS[:2])


def test_a_nan_stays_in_its_row():
    own = (LOGITS.value_rowids() == 3)[:, None]
    spoiled = with_gradient(RAGGED, LOGITS.with_values(tf.where(own, np.nan, LOGITS.values)))
    assert np.isnan(spoiled[0][3])
    for found, expected in zip(spoiled, with_gradient(RAGGED, LOGITS), strict=True):
        assert_close(tf.gather(found, [0, 1, 2, 4]), tf.gather(expected, [0, 1, 2, 4]), 0)


def test_logits_that_are_far_apart_or_infinite():
    logits = tf.constant([[[0.0, -5e3, -np.inf]], [[0.0, -np.inf, 0.0]]])
    assert tfops.CTCLoss(reduction=None)([[1], [1]], logits).numpy().tolist() == [5e3, np.inf]
    _, gradient = with_gradient([[0]], tf.RaggedTensor.from_tensor(logits[1:]), tfops.CTCLoss())
    assert_close(gradient.values, np.cos(np.log(2)) * np.array([[-0.5, 0, 0.5]]))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_long_rows_equal_tensorflows_loss(dtype):
    logits, rng = tf.cast(rows([300, 170], 9), dtype), np.random.default_rng(0)
    labels = tf.RaggedTensor.from_row_lengths(rng.integers(0, 8, 90, "int32"), [20, 70])
    dense = [labels.to_sparse(), tf.cast(logits.to_tensor(), "float32")]
    expected = tf.nn.ctc_loss(*dense, None, tf.constant([300, 170]), False, blank_index=-1)
    assert_close(tfops.CTCLoss(reduction=None)(labels, logits), expected)


def test_weights_and_reductions():
    losses, weights = over_every_path(LOGITS.values), np.arange(5.0)
    assert_close(tfops.CTCLoss()(RAGGED, LOGITS), losses.mean())
    assert_close(tfops.CTCLoss()(RAGGED, LOGITS, 2.0), 2 * losses.mean())
    assert_close(tfops.CTCLoss(reduction="sum")(RAGGED, LOGITS, weights[:, None]), losses @ weights)


def last(*labels):
    return tf.ragged.constant([*LABELS[:4], labels])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([last(0, 0, 0, 1), LOGITS], "row 4 has 5 frames, and its labels need 6"),
        ([last(3), LOGITS], "from 0 to 2.*row 4 has the label 3"),
        ([last(-1), LOGITS], "row 4 has the label -1"),
        ([last(0, 2, 1).to_tensor(-1), LOGITS], "`blank_index` makes 2.*row 4 has the label 2"),
        ([last(0.5), LOGITS], "must be whole numbers"),
        ([RAGGED[:4], LOGITS], "`y_true` must have as many rows as `y_pred`"),
        ([tf.one_hot(RAGGED, 3), LOGITS], r"`y_true` must hold the number.*\(5, None, 3\)"),
        ([RAGGED, LOGITS[..., 0]], r"`y_pred` must have shape \[rows, frames, classes\]"),
        ([RAGGED, keras.activations.softmax(LOGITS.to_tensor())], "`y_pred` must be logits"),
        ([RAGGED, LOGITS, np.ones((5, 2))], r"one weight for each row.*\(5, 2\)"),
        ([RAGGED, LOGITS, np.ones(1)], "one weight for each row.*1 for 5 rows"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        each_row(*arguments)


def test_a_blank_that_is_no_class():
    with pytest.raises(ValueError, match=r"`blank_index`.*-3 to 2.*=3"):
        tfops.CTCLoss(3)(RAGGED, LOGITS)


def recogniser(ragged=True, change=lambda x: x):
    x = keras.Input((None, 3), ragged=ragged)
    conv = L.SequenceConv(3, 2, kernel_initializer=keras.initializers.RandomNormal(seed=0))
    return keras.Model(x, change(conv(x if ragged else keras.layers.Masking()(x))))


@pytest.mark.slow
@pytest.mark.long
def test_a_model_trains_alike_in_every_way(monkeypatch):
    monkeypatch.undo()
    x, results = tf.cast(LOGITS, "float32"), []
    for model, data, jit_compile in [
        (recogniser(), (x, RAGGED), False),
        (tfops.jit(recogniser()), (x, RAGGED), False),
        (recogniser(ragged=False), (x.to_tensor(), RAGGED.to_tensor(-1)), True),
    ]:
        model.compile("sgd", tfops.CTCLoss(), jit_compile=jit_compile)
        assert model.jit_compile == jit_compile
        results.append([*(model.train_on_batch(*data) for _ in range(2)), *model.get_weights()])
        bad = last(0, 0, 0, 1)
        if jit_compile:  # which drops the check
            assert np.isnan(model.train_on_batch(data[0], bad.to_tensor(-1)))
            assert all(np.isfinite(w).all() for w in model.get_weights())
        else:
            with pytest.raises(tf.errors.InvalidArgumentError, match="its labels need"):
                model.train_on_batch(x, bad)
    for other in results[1:]:
        for pair in zip(results[0], other, strict=True):
            assert_close(*pair)


def test_logits_that_have_lost_their_mask_are_refused():
    model = recogniser(ragged=False, change=lambda x: x * 2.0)
    model.compile("sgd", tfops.CTCLoss(), run_eagerly=True)
    with pytest.raises(ValueError, match="must keep the mask"):
        model.test_on_batch(LOGITS.to_tensor(), RAGGED.to_tensor(-1))


def test_class_weights_are_refused():
    model = recogniser()
    model.compile("sgd", tfops.CTCLoss(), run_eagerly=True)
    with pytest.raises(ValueError, match="`class_weight` of `fit` must be None with `CTCLoss`"):
        model.train_on_batch(LOGITS, RAGGED.to_tensor(-1), class_weight={0: 2.0})


def test_it_is_saved_with_a_model(tmp_path):
    model = recogniser()
    model.compile("sgd", tfops.CTCLoss(0, "sum", "letters"))
    model.save(tmp_path / "model.keras")
    for loss in (
        keras.saving.load_model(tmp_path / "model.keras").loss,
        pickle.loads(pickle.dumps(model.loss)),
    ):
        assert (loss.blank_index, loss.reduction, loss.name) == (0, "sum", "letters")
