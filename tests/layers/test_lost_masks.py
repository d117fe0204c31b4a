"""A mask either arrives, or its loss is reported at the user's own line."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.helpers import assert_close, normal
from tfops._keras.quirks.masks import with_mask
from tfops.layers import PerStep, SequenceConv, SequencePool, SequenceTopK, SpectralNorm

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.filterwarnings("ignore:Layer .*does not support masking"),
]
IDS = np.array([[1, 2, 3, 0], [0, 4, 0, 1]])


def embedding():
    return L.Embedding(5, 2, mask_zero=True, name="words")


class Own(keras.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = embedding()

    def call(self, x):
        return self.embedding(x)


def test_per_step_refuses_a_wrapped_layer_that_makes_a_mask():
    with pytest.raises(ValueError, match="must not make a mask of the steps"):
        PerStep(SpectralNorm(embedding()))


@pytest.mark.parametrize("make", [Own, lambda: keras.Sequential([embedding(), L.Flatten()])])
def test_and_reports_one_deeper_inside(make):
    with pytest.raises(ValueError, match=r"must not make a mask of the steps.*`words`"):
        PerStep(make())(IDS)
    with pytest.warns(UserWarning, match=r"drops the mask that `words` makes"):
        PerStep(make())(tf.ragged.constant([[1, 0], []]))


def test_a_mask_of_the_letters_in_each_word_is_no_loss():
    letters = keras.Sequential([embedding(), SequenceTopK(1), SequencePool()])
    assert PerStep(letters)(np.stack([IDS, IDS])).shape == (2, 2, 2)


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("run", [lambda m: m(IDS), lambda m: m.predict(IDS, verbose=0)])
def test_the_warning_points_at_the_users_line_with_spectral_norm_too(normalised, run):
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, SequenceConv(2, 2, name="conv")(keras.ops.tanh(embedding()(ids))))
    model = tfops.add_spectral_norm(model) if normalised else model
    with pytest.warns(UserWarning, match="`conv` got padded steps with no mask") as caught:
        run(model)
    assert {x.filename for x in caught if "got padded" in str(x.message)} == {__file__}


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
