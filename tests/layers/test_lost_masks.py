"""Padding never counts as steps: a mask arrives, or the layer that misses it raises an error."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.helpers import assert_close, normal, rows
from tfops._keras.private import with_mask
from tfops.layers import (
    OnPadded,
    PerStep,
    RaggedReshape,
    SequenceConv,
    SequenceGather,
    SequencePool,
    SequenceTopK,
    SpectralNorm,
    ToRagged,
    TreePool,
)

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.filterwarnings("ignore:Layer .*does not support masking"),
]
IDS = np.array([[1, 2, 3, 1], [2, 0, 0, 0]], "int32")
RAGGED_IDS = tf.ragged.constant([[1, 2, 3, 1], [2]])
MEANS = [[1.75], [2]]
RUNS = {"call": lambda model, x: model(x), "predict": lambda model, x: model.predict_on_batch(x)}


def embedding(mask_zero=True):
    table = keras.initializers.Constant([[9], [1], [2], [3]])
    return L.Embedding(4, 1, table, mask_zero=mask_zero, name="words")


class Subclassed(keras.Model):
    """Computes `function(ids, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.parts = function, list(layers)

    def call(self, ids):
        return self.function(ids, *self.parts)


def functional(function, *layers):
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, function(ids, *layers))


def after_embedding(style, between, *layers):
    """A mean pool of `between(embedded ids, unmasked ones, *layers)`."""

    def function(ids, masked, bare, pool, *layers):
        return pool(between(masked(ids), bare(ids), *layers))

    ends = embedding(), L.Embedding(4, 1), SequencePool("mean", name="pool")
    return style(function, *ends, *layers)


LOSSES = {
    "residual": lambda: (lambda x, _, conv: x + conv(x), SequenceConv(1, 3)),
    "add": lambda: (lambda x, bare, add: add([x, bare]), L.Add()),
    "concatenate": lambda: (lambda x, bare, join: join([x, bare]), L.Concatenate()),
    "dense_after_concatenate": lambda: (
        lambda x, bare, join, dense: dense(join([x, bare])),
        *(L.Concatenate(), L.Dense(2)),
    ),
    "conv1d": lambda: (lambda x, _, conv: conv(x), L.Conv1D(2, 2, strides=2)),
    "lstm": lambda: (lambda x, _, lstm: 2 * lstm(x), L.LSTM(2, return_sequences=True)),
    "attention": lambda: (lambda x, _, attend: attend(2 * x, 2 * x), L.MultiHeadAttention(1, 2)),
    "per_step": lambda: (lambda x, _, dense: dense(2 * x), PerStep(L.Dense(2))),
    "inner_model": lambda: (
        lambda x, _, inner: inner(2 * x),
        keras.Sequential([SequenceConv(1, 2)]),
    ),
    "normalised": lambda: (lambda x, _, conv: conv(2 * x), SpectralNorm(SequenceConv(1, 2))),
    "dense": lambda: (lambda x, _, dense: dense(2 * x), L.Dense(2)),
    "scores": lambda: (lambda x, _: keras.ops.sum(x, -1)[..., None],),
    "features": lambda: (lambda x, _: keras.ops.take(x, [0, 0], axis=2),),
    "top_k": lambda: (lambda _, bare, top: top(bare) + 0, SequenceTopK(6)),
}


@pytest.mark.parametrize("style", [functional, Subclassed])
@pytest.mark.parametrize("how", LOSSES)
def test_a_lost_mask_is_refused(how, style):
    model = after_embedding(style, *LOSSES[how]())
    for run in (RUNS["call"], RUNS["call"], RUNS["predict"]):
        with pytest.raises(ValueError, match=r"must keep the mask of .*ToRagged\(\)"):
            run(model, IDS)


def test_the_error_names_both_layers_and_its_cure_works():
    with pytest.raises(ValueError, match="input of `pool` must keep the mask of `words`"):
        after_embedding(functional, lambda x, _: 2 * x)(IDS)
    cured = after_embedding(functional, lambda x, _, drop: 2 * drop(x), ToRagged())
    assert_close(cured(IDS) / 2, MEANS)


HARMLESS = {
    "never_masked": lambda: (lambda _, bare: 2 * bare,),
    "pooled": lambda: (lambda x, bare, pool: bare + pool(x)[:, None], SequencePool()),
    "kept_dimension": lambda: (
        lambda x, bare, pool: bare * pool(x),
        L.GlobalAveragePooling1D(keepdims=True),
    ),
    "repeated": lambda: (lambda x, _, pool, again: again(pool(x)), L.GRU(2), L.RepeatVector(4)),
    "cross_attention": lambda: (
        lambda x, bare, attend: attend(bare, x),
        L.MultiHeadAttention(1, 2),
    ),
    "gathered": lambda: (
        lambda x, bare, gather: gather([x, keras.ops.zeros_like(bare[..., 0], "int32")]),
        SequenceGather(),
    ),
    "additive": lambda: (lambda x, bare, attend: attend([bare, x]), L.AdditiveAttention()),
    "attention_pooling": lambda: (
        lambda x, _, heads: keras.ops.einsum("btk,btd->bkd", heads(x), x),
        L.Dense(3),
    ),
    "decoder": lambda: (
        lambda x, _, top, *rest: rest[2](rest[1](rest[0](top(x)))),
        *(SequenceTopK(2), L.Flatten(), L.Dense(6), L.Reshape((3, 2))),
    ),
    "joined_in_time": lambda: (lambda x, bare, join: join([bare, x]), L.Concatenate(1)),
    "filler_as_steps": lambda: (lambda x, _, top: top(x) + 0, SequenceTopK(2, mask_filler=False)),
}


@pytest.mark.parametrize("style", [functional, Subclassed])
@pytest.mark.parametrize("how", HARMLESS)
def test_dense_steps_with_no_padding_are_legal(how, style):
    model = after_embedding(style, *HARMLESS[how]())
    assert_close(model(IDS), model.predict_on_batch(IDS))


@pytest.mark.parametrize("style", [functional, Subclassed])
def test_a_mask_that_is_passed_counts(style):
    def function(ids, masked, bare, join, pool):
        return pool(join([masked(ids), bare(ids)]), mask=keras.ops.not_equal(ids, 0))[:, :1]

    model = style(function, embedding(), L.Embedding(4, 1), L.Concatenate(), SequencePool("mean"))
    for run in RUNS.values():
        assert_close(run(model, IDS), MEANS)


def ragged_model(*between, mask_zero=False):
    ids = keras.Input((None,), dtype="int32", ragged=True, name="ids")
    return keras.Sequential([ids, embedding(mask_zero), *between, SequencePool("mean")])


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_ragged_model_refuses_dense_rows_unless_it_masks_them(run):
    model = ragged_model()
    with pytest.raises(ValueError, match="must be ragged, as it is in the input `ids`"):
        run(model, IDS)
    assert_close(model(RAGGED_IDS), MEANS)
    assert_close(model.layers[-1](np.ones((2, 3, 1))), [[1], [1]])  # by itself, it may
    assert_close(run(ragged_model(mask_zero=True), IDS), MEANS)


def test_so_does_keras_export(tmp_path):
    with pytest.raises(ValueError, match=r"tfops\.export_saved_model"):
        ragged_model().export(tmp_path, verbose=False)


@pytest.mark.parametrize("shape", [(-1, 1), (2, 1)])
def test_rows_that_keras_reshape_has_mixed_are_refused(shape):
    ids = tf.ragged.constant([[1, 2, 3], [2]])
    with pytest.raises(ValueError, match="use `RaggedReshape`"):
        ragged_model(L.Reshape(shape))(ids)


@pytest.mark.parametrize("dense", [L.Reshape((-1, 1)), lambda x: x.to_tensor()])
def test_and_in_a_subclassed_model(dense):
    model = Subclassed(
        lambda x, conv, pool: pool(dense(conv(x))), SequenceConv(1, 1), SequencePool()
    )
    with pytest.raises(ValueError, match="must be ragged"):
        model(rows([3, 1], 1))


def test_a_layer_may_serve_a_ragged_input_and_a_dense_one():
    ragged, dense, pool = keras.Input((None, 1), ragged=True), keras.Input((3, 1)), SequencePool()
    model, x = keras.Model([ragged, dense], [pool(ragged), pool(dense)]), normal(2, 3, 1)
    assert_close(*model([tf.RaggedTensor.from_tensor(x), tf.constant(x)]))


def test_a_loss_refuses_predictions_that_have_lost_their_mask():
    def fit(loss, labels, **options):
        model = functional(
            lambda ids, e, dense: dense(2 * e(ids)), embedding(), PerStep(L.Dense(4))
        )
        model.compile("sgd", tfops.PerStepLoss(loss))
        return model.train_on_batch(IDS, labels, **options)

    kind = keras.losses.SparseCategoricalCrossentropy
    with pytest.raises(ValueError, match="must keep the mask"):
        fit(kind(from_logits=True), IDS)
    assert fit(kind(from_logits=True, ignore_class=0), IDS) > 0
    assert fit(kind(from_logits=True), IDS, sample_weight=IDS > 0) > 0


@pytest.mark.parametrize("head", [lambda: L.Dense(4), lambda: L.TimeDistributed(L.Dense(4))])
def test_also_in_a_tagger_of_keras_layers(head):
    layers = [embedding(), L.Conv1D(2, 1), head()]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    model.compile("sgd", tfops.PerStepLoss("sparse_categorical_crossentropy"))
    with pytest.raises(ValueError, match="must keep the mask of `words`"):
        model.test_on_batch(IDS, IDS)


class Own(keras.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = embedding()

    def call(self, x):
        return self.embedding(x)


@pytest.mark.parametrize("form", [tf.constant, tf.RaggedTensor.from_tensor])
@pytest.mark.parametrize(
    "make", [embedding, Own, lambda: keras.Sequential([embedding(), L.ReLU()])]
)
def test_a_mask_made_inside_per_step_comes_out(make, form):
    ids = keras.Input((None,), dtype="int32", ragged=form is not tf.constant)
    model = keras.Sequential([ids, PerStep(make()), SequencePool("mean")])
    for run in RUNS.values():
        assert_close(run(model, form(IDS)), MEANS)


def test_or_is_refused_if_it_is_lost_inside():
    with pytest.raises(ValueError, match=r"must pass on the mask.*drops the mask of `words`"):
        PerStep(keras.Sequential([embedding(), L.Flatten()]))(RAGGED_IDS)


def test_the_filler_of_top_k_in_nested_rows():
    x = tf.ragged.constant([[[[-3.0], [-1.0], [-2.0]], [[-5.0]]]], ragged_rank=2)
    means = [[[-1.5], [-5]]]
    for between in (L.Identity(), PerStep(L.Identity())):
        with pytest.raises(ValueError, match="put `ToRagged`, which drops the filler"):
            SequencePool("mean")(between(SequenceTopK(2)(x)))
    assert SequencePool("mean")(ToRagged()(SequenceTopK(2)(x))).to_list() == means
    assert PerStep(SequencePool("mean"))(SequenceTopK(2)(x)).to_list() == means
    assert PerStep(L.Identity())(SequenceTopK(2)(x))._keras_mask.to_list() == [[[1, 1], [1, 0]]]
    for flatten in (RaggedReshape((-1,)), PerStep(L.Flatten())):
        assert_close(SequencePool("sum")(flatten(SequenceTopK(2)(x))), [[-6, -2]])


@pytest.mark.parametrize("parent", [0, 1])
def test_a_last_node_with_the_id_of_padding_is_refused(parent):
    nodes, pool = embedding()(np.array([[1, 2, 0]])), TreePool("sum")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"padded with -1.*its node 2 masked"):
        pool([nodes, np.array([[-1, 0, parent]])])
    assert_close(pool([nodes, np.array([[-1, 0, -1]])]), [[3]])


def test_on_padded_refuses_a_value_that_has_lost_its_mask():
    attend = OnPadded(L.MultiHeadAttention(1, 2))
    with pytest.raises(ValueError, match="must keep the mask of `words`"):
        after_embedding(functional, lambda x, _: attend(x, 2 * x))(IDS)


def test_a_mask_of_the_letters_in_each_word_is_no_loss():
    letters = keras.Sequential([embedding(), SequenceTopK(1), SequencePool()])
    assert PerStep(letters)(np.stack([IDS, IDS])).shape == (2, 2, 1)


@pytest.mark.parametrize("between", [L.Identity, lambda: PerStep(L.Identity())])
def test_what_fills_a_short_row_of_top_k_is_masked(between):
    x = tf.ragged.constant([[[-3.0], [-1.0], [-2.0]], [[-5.0]], []], ragged_rank=1)
    layers = [keras.Input((None, 1), ragged=True), SequenceTopK(4), between()]
    again = keras.Sequential([*layers, SequenceTopK(2, pad_value=9.0)])
    assert_close(again(x)[..., 0], [[-1, -2], [-5, 9], [9, 9]])
    assert_close(
        keras.Sequential([*layers, SequencePool("mean")]).predict_on_batch(x), [[-2], [-5], [0]]
    )


@pytest.mark.parametrize("form", ["ragged", "masked", "dense", "compiled"])
@pytest.mark.parametrize("ignored", [-1, 255])
def test_a_metric_leaves_out_the_class_that_the_loss_ignores(form, ignored):
    labels, logits = np.array([[0, ignored, 2], [ignored, 1, 1]]), tf.constant(normal(2, 3, 3))
    real = np.array([[1, 1, 1], [1, 1, form == "dense"]], bool)
    inner = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
    metric = tfops.PerStepMetric(inner, ignore_class=ignored)
    metric = tfops.PerStepMetric.from_config(metric.get_config())
    weights = np.array([1, 3], "float32")
    if form == "ragged":
        found = metric(*(tf.ragged.boolean_mask(x, real) for x in (labels, logits)), weights)
    else:

        def run(labels, logits, real):
            return metric(
                labels, logits if form == "dense" else with_mask(logits + 0, real), weights
            )

        run = tf.function(run, jit_compile=True, autograph=False) if form == "compiled" else run
        found = run(labels, logits, tf.constant(real))
    kept = real & (labels != ignored)
    assert_close(found, inner(labels[kept], logits[kept], (weights[:, None] * kept)[kept]))


def test_ignore_class_needs_classes():
    with pytest.raises(ValueError, match=r"`ignore_class`, `y_true` must hold one class.*\(3,\)"):
        tfops.PerStepMetric("accuracy", ignore_class=0)(normal(1, 2, 3), normal(1, 2, 3))
    with pytest.raises(TypeError, match=r"`ignore_class` must be an integer.*0.5"):
        tfops.PerStepMetric("accuracy", ignore_class=0.5)
