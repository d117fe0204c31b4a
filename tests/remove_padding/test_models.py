"""Whole models: their inputs, names, masks, losses and files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

import tfops
from tests.helpers import assert_close, plain, rows
from tests.remove_padding.oracle import assert_same_on_each_row, ported, randomised
from tests.remove_padding.test_layers import CASES, model_of

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
IDS = tf.ragged.constant([[4, 1, 2, 3, 1], [3], [2, 2]])
op_by_op = pytest.mark.usefixtures("op_by_op")


def text_model(*layers, length=None, mask_zero=False):
    start = [keras.Input((length,), dtype="int32"), K.Embedding(6, 4, mask_zero=mask_zero)]
    return randomised(keras.Sequential([*start, *layers]))


@op_by_op
def test_only_the_inputs_that_hold_sequences_become_ragged():
    shapes = {"ids": (7,), "marks": (7, 2), "extra": (7,), "country": (1,)}
    x = {
        name: keras.Input(shape, dtype="int32" if name in ("ids", "country") else None, name=name)
        for name, shape in shapes.items()
    }
    steps = K.Concatenate()(
        [K.Embedding(6, 4)(x["ids"]), x["marks"], K.RepeatVector(7)(x["extra"])]
    )
    rest = [K.GRU(3)(steps), K.Flatten()(K.Embedding(6, 2)(x["country"]))]
    model = keras.Model(x, {"class": K.Dense(2)(K.Concatenate()(rest)), "tags": K.Dense(2)(steps)})
    copy = assert_same_on_each_row(model, (7, 7))
    assert {name for name, y in copy.input.items() if y.ragged} == {"ids", "marks"}
    assert copy.output.keys() == {"class", "tags"}


@op_by_op
def test_a_loaded_model_with_masks(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = K.Embedding(6, 4, mask_zero=True)(ids)
    x = K.Add()([x, K.Dense(4)(x)])
    x = K.MultiHeadAttention(1, 2)(y := K.Concatenate()([x, x]), y)
    randomised(keras.Model(ids, K.GlobalAveragePooling1D()(x))).save(tmp_path / "old.keras")
    model = keras.saving.load_model(tmp_path / "old.keras")
    copy = tfops.remove_padding(model)  # with no warning, since each layer follows the mask
    assert_close(copy(IDS), model(IDS.to_tensor()))


@op_by_op
def test_a_masked_step_inside_a_row_counts_as_it_does_in_the_original():
    ids = tf.ragged.constant([[4, 0, 2]])
    for layers in ([K.GRU(2)], [K.Conv1D(2, 2), K.GlobalMaxPooling1D()]):
        model = text_model(*layers, mask_zero=True)
        assert_close(ported(model)(ids), model(ids.to_tensor()))
    model = randomised(
        keras.Sequential([keras.Input((3, 1)), K.Masking(-9), K.GRU(2, unroll=True)])
    )
    x = np.array([[[1], [-9], [2]]], "float32")
    assert_close(ported(model)(tf.RaggedTensor.from_tensor(x)), model(x))


@op_by_op
def test_text_keeps_its_vocabulary_and_its_longest_length():
    to_ids = K.TextVectorization(output_sequence_length=3, name="to_ids")
    to_ids.adapt(["a fine film", "dull"])
    layers = [keras.Input((), dtype="string"), to_ids, K.Embedding(6, 4, mask_zero=True), K.GRU(2)]
    model, texts = keras.Sequential(layers), tf.constant(["a dull new fine film", "Fine!"])
    copy = tfops.remove_padding(model)
    assert_close(copy(texts), model(texts))
    assert copy.get_layer("to_ids").get_vocabulary() == to_ids.get_vocabulary()


def test_the_warning_names_the_layers_that_read_padding():
    layers = [K.BatchNormalization(), K.Conv1D(2, 3, name="conv"), K.Dense(2)]
    model = text_model(*layers, K.GlobalAveragePooling1D(name="mean"), mask_zero=True)
    names = r"padding: `conv` \(Conv1D\), `mean` \(GlobalAveragePooling1D\)\. "
    with pytest.warns(UserWarning, match=names):
        tfops.remove_padding(model)


@op_by_op
def test_padding_each_row_gives_a_max_pool_its_old_results():
    model = text_model(K.Conv1D(8, 3, activation="relu"), K.GlobalMaxPooling1D(), length=20)
    padded = tfops.layers.SequencePad((0, 3))(IDS)
    assert_close(ported(model)(padded), model(IDS.to_tensor(shape=[3, 20])))


@op_by_op
def test_names_policies_regularizers_and_frozen_weights_carry_over():
    options = {"activity_regularizer": "l2", "bias_regularizer": "l1"}
    model = text_model(
        K.SeparableConv1D(4, 1, depthwise_regularizer="l2", name="first", **options),
        K.Dense(4, name="second", **options),
        K.BatchNormalization(trainable=False, name="third"),
        K.Conv1D(2, 1, dtype="mixed_float16", kernel_constraint="non_neg", name="fourth"),
    )
    model.get_layer("fourth").bias.trainable = False
    shapes = [len(x._inbound_nodes) for x in model.layers]
    copy = ported(model)
    assert isinstance(copy, keras.Sequential)
    assert {x.name for x in model.layers} <= {x.name for x in copy.layers}
    assert len(copy.trainable_weights) == len(model.trainable_weights)
    assert copy.get_layer("fourth").dtype_policy.name == "mixed_float16"
    assert isinstance(copy.get_layer("fourth").kernel.constraint, keras.constraints.NonNeg)
    copy(IDS[:1]), model(IDS[:1].to_tensor())
    assert_close(sum(copy.losses), sum(model.losses))
    assert shapes == [len(x._inbound_nodes) for x in model.layers]


@op_by_op
def test_spatial_dropout_drops_whole_features_of_a_row():
    copy, x = ported(model_of(K.SpatialDropout1D(0.5))), rows([6] * 20, 4)
    scales = (copy(x, training=True) / x).to_tensor().numpy()
    assert set(scales.round(3).ravel()) == {0, 2}
    assert np.ptp(scales, axis=1).max() < 1e-5 < np.ptp(scales, axis=0).min()


def many_layers(x):
    for name in ("dropouts", "separable", "features", "batch_norm", "excited", "ends", "centred"):
        x = CASES[name](x)
    return CASES["shared"](x)


@pytest.mark.long
@pytest.mark.full
def test_the_copy_saves_exports_and_trains_under_jit(tmp_path):
    copy, x = ported(randomised(model_of(many_layers))), rows([9, 0, 14], 4)
    expected = copy(x)
    copy.save(tmp_path / "copy.keras")
    loaded = keras.saving.load_model(tmp_path / "copy.keras")
    assert len(loaded.weights) == len(copy.weights)
    tfops.export_saved_model(loaded, tmp_path / "export")
    serve = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    assert_close(serve(**plain("x", x))["output_0"], expected)
    tfops.jit(loaded).compile(keras.optimizers.SGD(1e-3), "mse")
    assert np.isfinite(loaded.train_on_batch(x, np.zeros((3, 4))))
    assert np.isfinite(np.concatenate([w.ravel() for w in loaded.get_weights()])).all()


@pytest.mark.parametrize("name", [x for x in CASES if x not in ("ours",)])
@pytest.mark.full
def test_each_layer_saves_and_runs_under_jit(name, tmp_path):
    copy, x = ported(randomised(model_of(CASES[name]))), rows([9, 0, 14], 4)
    copy.save(tmp_path / "copy.keras")
    loaded = tfops.jit(keras.saving.load_model(tmp_path / "copy.keras"))
    assert_close(loaded.predict(x, verbose=0), copy(x), 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": ["y"]}, ValueError, r"`inputs` must name.*\['x'\].*\['y'\]"),
        ({"inputs": [0]}, TypeError, r"`inputs` must hold the names"),
        ({"per_step": ["nobody"]}, ValueError, r"`per_step` must name layers.*nobody"),
        ({}, ValueError, r"must have a sequence on axis 1.*\(None, 5, 4\)"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        tfops.remove_padding(model_of(K.Dense(2), 5), **options)


@op_by_op
def test_a_masked_step_that_some_layer_would_read_is_refused():
    tagger = ported(text_model(K.GRU(2, return_sequences=True), mask_zero=True))
    assert tagger(IDS).row_lengths().numpy().tolist() == [5, 1, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"such as the id 0.*1 such steps"):
        tagger(tf.ragged.constant([[4, 0, 2]]))


@op_by_op
def test_a_mask_of_the_users_own_stands_in_place_of_the_embeddings():
    ids = keras.Input((None,), dtype="int32")
    x = K.Embedding(6, 4, mask_zero=True)(ids)
    model = keras.Model(ids, K.GlobalAveragePooling1D()(x, mask=keras.ops.not_equal(ids, 1)))
    assert_close(ported(model)(IDS[:1]), model(IDS[:1].to_tensor()))


@op_by_op
def test_a_frozen_model_thaws_and_keeps_its_policy():
    model = text_model(keras.Sequential([K.Conv1D(2, 2), K.Dense(2)], name="base"))
    model.trainable, model.dtype_policy = False, "mixed_float16"
    copy = ported(model)
    assert (copy.trainable, copy.dtype_policy.name) == (False, "mixed_float16")
    copy.trainable = True
    assert len(copy.trainable_weights) == 5


@op_by_op
def test_a_file_keeps_the_dtypes_of_operators_and_the_activity_losses(tmp_path):
    def body(x):
        y = K.ActivityRegularization(0.1, dtype="float64")(K.Dense(2, dtype="float64")(x))
        return keras.ops.mean(y[:, 1:], 1)

    (copy := ported(model_of(body, 5))).save(tmp_path / "copy.keras")
    loaded, x = keras.saving.load_model(tmp_path / "copy.keras"), rows([3, 2], 4)
    assert loaded(x).dtype == copy(x).dtype == tf.float64
    assert_close(loaded.losses, copy.losses)


@pytest.mark.long
def test_an_operator_after_an_embedding_trains_under_jit():
    ids = keras.Input((None,), dtype="int32")
    x = K.Embedding(6, 4)(ids)
    model = keras.Model(ids, K.GlobalAveragePooling1D()(x + keras.ops.relu(x)))
    copies = [ported(model), tfops.jit(ported(model))]
    for copy in copies:
        copy.compile("sgd", "mse")
        copy.train_on_batch(IDS, np.ones((3, 4)))
    assert_close(*(copy.get_weights()[0] for copy in copies))
