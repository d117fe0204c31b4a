"""`check_rows` passes sound models, and names the layer at fault in the others."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.conformance.layers import SAMPLES
from tests.helpers import normal, rows
from tfops import check_rows
from tfops.layers import OnPadded, PerStep, SequenceConv, SequencePool, SpectralNorm, ToPadded

pytestmark = [
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.filterwarnings("ignore:Layer .*does not support masking"),
]

X = rows([3, 0, 6, 1], 4)
IDS = np.array([[1, 2, 0, 0], [3, 1, 2, 4], [2, 0, 0, 0]])


def on_rows(function, name=None):
    x = keras.Input((None, 4), ragged=True)
    return keras.Model(x, function(x), name=name)


def on_padded(function, name=None):
    x = keras.Input((None, 4))
    return keras.Model(x, function(x), name=name)


def on_ids(*layers):
    model = keras.Sequential([keras.Input((None,), dtype="int32")])
    for layer in (L.Embedding(5, 4, mask_zero=True), *layers):
        model.add(layer)
    return model


def attend(x):
    return L.MultiHeadAttention(2, 3)(x, x)


class Centring(keras.Layer):
    """Subtracts a share of the batch's mean, and keeps state of each kind."""

    def __init__(self, share=1.0, **kwargs):
        super().__init__(**kwargs)
        self.share, self.calls = share, tf.Variable(0)
        self.total = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        self.calls.assign_add(1), self.total.assign_add(1.0)
        return x - self.share * tf.reduce_mean(x, 0)


@pytest.mark.parametrize(
    "name", ["conv", "pool_nested", "tree", "tree_edges", "to_padded", "positions", "on_padded"]
)
def test_our_layers_pass(name):
    sample = next(x for x in SAMPLES if x.name == name)
    check_rows(sample.model(), sample.inputs())


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"], indirect=True)
@pytest.mark.slow
def test_a_masked_model_passes(policy):
    layers = [SequenceConv(4, 3), L.Dropout(0.5), SequenceConv(4, 2, strides=2)]
    check_rows(on_ids(*layers), IDS)
    check_rows(on_ids(*layers, SequencePool(), SpectralNorm(L.Dense(2, dtype="float32"))), IDS)


LEAKS = {
    "scaled": lambda: on_padded(lambda x: attend(keras.ops.square(x + attend(x)))),
    "pooled": lambda: on_padded(lambda x: L.GlobalAveragePooling1D()(keras.ops.cos(x))),
    "bias": lambda: on_padded(lambda x: keras.ops.sum(L.Dense(2, bias_initializer="ones")(x), 1)),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_model_that_reads_the_padding_in_on_padded_is_named(name):
    model = on_rows(
        lambda x: OnPadded(LEAKS[name](), follows_mask=True, name="leaky")(PerStep(L.Dense(4))(x))
    )
    with pytest.raises(ValueError, match=r"row 0 when it runs alone, first from the layer `leaky`"):
        check_rows(model, X)


def test_added_zeros_show_a_layer_that_ignores_the_mask():
    model = on_ids(L.Dense(4), L.GroupNormalization(2, name="norm"), SequencePool())
    with pytest.raises(ValueError, match="when zeros follow it, first from the layer `norm`"):
        check_rows(model, IDS)


def test_the_path_leads_into_nested_models():
    total = L.Lambda(lambda x: tf.reduce_sum(x, 1), name="total")
    inner = on_padded(lambda x: L.ReLU()(total(L.Dense(2, bias_initializer="ones")(x))), "inner")
    with pytest.raises(ValueError, match="layer `inner/total`"):
        check_rows(on_rows(lambda x: inner(ToPadded()(x))), X)


class Averaging(keras.Model):
    def __init__(self, mask_zero):
        super().__init__()
        self.embed, self.pool = L.Embedding(5, 2, mask_zero=mask_zero), SequencePool("average")

    def call(self, ids):
        return {"mean": self.pool(self.embed(ids)), "nothing": None}


def sequential(mask_zero):
    return keras.Sequential([L.Embedding(5, 2, mask_zero=mask_zero), SequencePool("average")])


@pytest.mark.parametrize("make", [Averaging, sequential])
def test_ids_get_zeros_in_a_model_that_declares_no_input(make):
    sound, leaky = make(True), make(False)
    sound(IDS), leaky(IDS)
    check_rows(sound, IDS)
    with pytest.raises(ValueError, match="when zeros follow it"):
        check_rows(leaky, IDS)


def test_images_and_ids_of_a_fixed_length_get_no_zeros():
    fields = keras.Sequential([L.Embedding(5, 2), L.Flatten(), L.Dense(1)])
    fields(IDS)
    check_rows(fields, IDS)
    images = keras.Sequential([keras.Input((None, None, 1)), L.GlobalAveragePooling2D()])
    check_rows(images, normal(2, 3, 3, 1))


def test_the_callers_tensor_keeps_its_mask():
    x, model = L.Masking()(X.to_tensor()), on_padded(attend)
    check_rows(model, x)
    np.testing.assert_array_equal(x._keras_mask, tf.sequence_mask(X.row_lengths()))


def test_a_masked_logit_hides_no_change():
    masked = L.Lambda(lambda x: x + np.array([0, -1e9, -1e9], "float32"))
    with pytest.raises(ValueError, match="another result"):
        check_rows(keras.Sequential([keras.Input((3,)), Centring(), masked]), normal(4, 3))


def test_named_inputs_in_any_order():
    b, a = keras.Input((2,), name="b"), keras.Input((None,), dtype="int32", name="a")
    pooled = L.GlobalAveragePooling1D(name="mean")(L.Embedding(5, 2)(a))
    with pytest.raises(ValueError, match="when zeros follow it, first from the layer `mean`"):
        check_rows(keras.Model([b, a], pooled + b), {"b": normal(3, 2), "a": IDS, "c": IDS})


def test_a_layer_with_no_graph_keeps_its_state():
    layer, x = Centring(), normal(4, 2)
    layer(x)
    with pytest.raises(ValueError, match=r"row 0 when it runs alone$"):
        check_rows(layer, x)
    assert (int(layer.calls), float(layer.total)) == (1, 1)


def test_a_fixed_batch_size_and_a_recurrent_state():
    model = keras.Sequential([keras.Input((3, 2), batch_size=4), L.SimpleRNN(2, stateful=True)])
    model(normal(4, 3, 2))
    before = model.layers[0].states[0].numpy()
    check_rows(model, normal(4, 3, 2, seed=1))
    np.testing.assert_array_equal(model.layers[0].states[0].numpy(), before)


def test_a_model_that_has_been_trained():
    model = on_rows(lambda x: L.Dense(1)(SequencePool()(x)))
    model.compile("sgd", "mse")
    model.fit(X, normal(4, 1), verbose=0)
    check_rows(model, X)


def test_a_layer_may_hold_a_dict_whose_keys_cannot_be_sorted():
    dense = L.Dense(2)
    dense.notes = {1: "a", "b": 2}
    check_rows(on_rows(PerStep(dense)), X)


def test_the_tolerance_follows_the_dtype_unless_it_is_given():
    def model(dtype):
        return keras.Sequential([keras.Input((2,), dtype=dtype), Centring(1e-6, dtype=dtype)])

    check_rows(model("float32"), normal(4, 2))
    check_rows(model("float64"), normal(4, 2), tolerance=1e-4)
    with pytest.raises(ValueError, match="another result"):
        check_rows(model("float64"), normal(4, 2))


@pytest.mark.parametrize(
    ("make", "inputs", "options", "message"),
    [
        (lambda: L.Dense(2), X, {}, "`model` must be built"),
        (on_ids, IDS[:0], {}, r"same number of rows, at least 1.*\(0, 4\)"),
        (on_ids, [IDS, IDS[:2]], {}, "same number of rows"),
        (on_ids, IDS, {"tolerance": -1}, "`tolerance`.*-1"),
        (lambda: on_ids(L.Lambda(tf.reduce_sum)), IDS, {}, "a result for each row"),
    ],
)
def test_bad_use(make, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        check_rows(make(), inputs, **options)


@pytest.mark.parametrize("length", [None, 8])
@pytest.mark.parametrize("side", [(0, 4), (4, 0)], ids=["after", "before"])
def test_taking_zeros_off_shows_a_leak_that_more_zeros_would_not(length, side):
    def model(*layers):
        words = L.Embedding(
            5, 1, keras.initializers.Constant([[9], [1], [2], [3], [4]]), mask_zero=True
        )
        return keras.Sequential([keras.Input((length,), dtype="int32"), words, *layers])

    ids = np.pad([[1, 2, 3, 4], [4, 3, 2, 1]], [(0, 0), side])
    leaky = model(L.Conv1D(1, 2, kernel_initializer="ones"), L.GlobalMaxPooling1D(name="pool"))
    with pytest.raises(
        ValueError, match="when its zeros are taken off, first from the layer `pool`"
    ):
        check_rows(leaky, ids)
    check_rows(model(SequenceConv(1, 2), SequencePool()), ids)
    check_rows(model(L.Dense(2), L.Lambda(tf.sin)), ids)


def test_a_model_that_pads_with_another_value():
    model = keras.Sequential([keras.Input((None, 4)), L.Masking(-1.0), SequencePool("mean")])
    check_rows(model, X.to_tensor(-1.0))
