"""Each behaviour of Keras that tfops relies on beyond its docs. A failure means that it changed."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.helpers import assert_close, normal
from tfops._keras import model_copy, private
from tfops._keras.private import (
    Enclosing,
    OwnActivityLoss,
    Substitution,
    call_that_gave,
    take_signatures,
)
from tfops._keras.shapes import comes_later
from tfops._keras.sublayers import (
    built_shape,
    finish_building,
    fully_built,
    is_graph,
    own_weights,
    sublayers,
    weights_have_values,
)

IDS = np.array([[1, 2, 0]])


def test_a_hidden_activity_regularizer_is_not_applied_and_a_visible_one_is():
    class Hiding(OwnActivityLoss):
        def call(self, x):
            return x

    hiding, showing = Hiding(activity_regularizer="l2"), L.Identity(activity_regularizer="l2")
    hiding._call_without_activity_loss(normal(1, 2)), showing(normal(1, 2))
    assert (len(hiding.losses), len(showing.losses)) == (0, 1)
    assert isinstance(hiding.activity_regularizer, keras.regularizers.L2)


@pytest.mark.parametrize("forged", [True, False])
def test_shapes_masks_and_training_are_routed_by_signature(forged):
    class Inner(keras.Layer):
        def build(self, query_shape, value_shape): ...
        def call(self, query, value, value_mask=None): ...

    class Spy(keras.Layer):
        def __init__(self):
            if forged:
                take_signatures(self, Inner())
            super().__init__()
            self.supports_masking = True

        def build(self, *args, **kwargs):
            seen.update(kwargs)

        def call(self, *args, **kwargs):
            seen.update(kwargs)
            return args[0]

    class Outer(keras.Layer):
        def call(self, ids, training=None):
            return spy(tf.ones([1, 2]), embed(ids))

    seen, spy, embed, outer = {}, Spy(), L.Embedding(3, 2, mask_zero=True), Outer()
    outer.built = True
    outer(IDS, training=True)
    routed = {"query_shape", "value_shape", "value_mask", "training"}
    assert seen.keys() & routed == (routed if forged else set())


def test_a_substitution_keeps_losses_and_passes_on_assignments_and_the_enclosing_scope():
    a, b, count = (keras.Variable(0.0) for _ in range(3))
    layer = L.ActivityRegularization(l1=1.0)
    with Substitution([(a, tf.constant(2.0))]) as scope:
        count.assign(a + 1)
        layer(np.ones((1, 2)))
    assert (float(a), float(count), list(map(float, scope.losses))) == (0, 3, [2])

    outer = keras.StatelessScope([(b, 5.0)], collect_losses=True)
    with outer, Substitution([(a, tf.constant(2.0))]) as scope:
        count.assign(a + b)
        layer(np.ones((1, 2)))
    assert (float(count), float(outer.get_current_value(count))) == (3, 7)
    assert (len(outer.losses), len(scope.losses)) == (0, 1)


def test_a_users_sublayers_come_in_the_order_of_assignment():
    layer = keras.Layer()
    layer.z = None
    layer.m = L.Dense(1, name="first")
    layer.many = {"b": L.Dense(1, name="second"), "a": L.Dense(1, name="third")}
    layer.z = [L.Dense(1, name="fourth")]
    assert [x.name for x in sublayers(layer)] == ["first", "second", "third", "fourth"]


ATTENTION = ["query", "key", "value", "attention_output"]


@pytest.mark.parametrize(
    ("make", "arguments", "expected"),
    [
        (lambda: L.Bidirectional(L.GRU(2, name="x")), 1, ["forward_x", "backward_x"]),
        (lambda: L.MultiHeadAttention(1, 2), 2, ATTENTION),
        (lambda: L.GroupQueryAttention(2, 2, 1), 2, ATTENTION),
    ],
)
def test_the_order_in_keras_layers_holds_however_keras_assigns_them(make, arguments, expected):
    layer = make()
    layer(*[normal(1, 2, 2)] * arguments)
    for _ in range(2):
        assert [x.name for x in sublayers(layer) if x.weights] == expected
        layer._layers.reverse()


def test_the_order_of_a_layers_own_weights():
    cell, separable = L.LSTMCell(2), L.SeparableConv1D(2, 1)
    cell.build((None, 2)), separable.build((None, 2, 2))
    assert [w.name for w in own_weights(cell)] == ["kernel", "recurrent_kernel", "bias"]
    assert [w.name for w in own_weights(separable)][:2] == ["depthwise_kernel", "pointwise_kernel"]


def test_a_mask_can_be_read_also_where_a_replayed_one_hides_it():
    x = L.Embedding(3, 2, mask_zero=True)(IDS)
    for found in (private.mask_of(x), *private.masks_of(x, [None, None])):
        np.testing.assert_array_equal(found, IDS > 0)
    assert private.mask_of(tf.ones([1, 2])) is None


def test_a_fresh_tensor_can_be_given_a_mask():
    np.testing.assert_array_equal(
        private.mask_of(private.with_mask(tf.ones([1, 3]), IDS > 0)), IDS > 0
    )


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (L.LSTM, {"sequences": "mask"}),
        (L.Attention, {"inputs": "mask"}),
        (L.MultiHeadAttention, {x: f"{x}_mask" for x in ("query", "value", "key")}),
    ],
)
def test_where_keras_layers_take_their_masks(layer, expected):
    signature = inspect.signature(layer.call)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    assert private.mask_keywords(signature) == expected


@pytest.mark.slow
def test_recurrent_layers_in_a_model_can_pass_a_mask_on():
    model = keras.Sequential([L.SimpleRNN(2, return_sequences=True), L.GlobalAveragePooling1D()])
    embed, supported = L.Embedding(3, 2, mask_zero=True), model.supports_masking
    with private.passing_masks(model):
        assert_close(model(embed(IDS)), model(embed(IDS[:, :2])))
    assert model.supports_masking == supported


def test_overlapping_patches_end_with_the_last():
    layer = L.SimpleRNN(2)
    layer.supports_masking = False
    first, second = private.passing_masks(layer), private.passing_masks(layer)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert layer.supports_masking
    second.__exit__(None, None, None)
    assert not layer.supports_masking


def test_an_enclosed_layer_keeps_its_state_in_sight():
    class Counting(L.Dropout):
        def build(self, shape):
            self.weight, self.count = self.add_weight(shape=()), keras.metrics.Sum()

    class Around(Enclosing):
        def __init__(self, layer):
            super().__init__()
            self._enclose(layer)

    inner = Counting(0.5)
    inner.build(()), setattr(inner, "supports_jit", False)
    outer = Around(inner)
    assert list(outer._flatten_layers()) == [outer]
    for name in ("weights", "variables", "metrics", "trainable_variables"):
        assert list(map(id, getattr(outer, name))) == list(map(id, getattr(inner, name))) != []
    outer.trainable = False
    assert (inner.trainable, outer.supports_jit) == (False, False)


def test_the_outermost_layer_and_a_trace_for_building_can_be_told():
    seen = []

    class Spy(keras.Layer):
        def __call__(self, x):
            seen.append((private.outermost(self), private.only_finds_shapes()))
            return super().__call__(x)

        def call(self, x):
            return x

        def build(self, shape): ...

    class Outer(keras.Model):
        def call(self, x):
            return self.spy(x)

    outer = Outer()
    outer.spy = spy = Spy()
    outer(tf.ones([1, 1])), spy(tf.ones([1, 1]))
    assert seen == [(spy, True), (outer, False), (spy, False)]


@pytest.mark.parametrize(
    ("make", "name"), [(lambda: L.Dense(3), "kernel"), (lambda: L.Embedding(4, 3), "embeddings")]
)
def test_where_lora_keeps_its_factors(make, name):
    layer = make()
    layer.build((None, 4))
    weight = layer.weights[0]
    layer.enable_lora(2, b_initializer="ones", lora_alpha=6)
    assert [w.shape for w in private.lora_factors(layer, weight)] == [(4, 2), (2, 3)]
    assert sum(private.is_lora_factor(layer, x) for x in layer.weights) == 2
    assert_close(private.with_lora_update(layer, weight), getattr(layer, name))


def test_a_cell_keeps_its_dropout_mask_until_it_is_reset():
    cell, x, state = L.GRUCell(8, dropout=0.5), normal(4, 8), [normal(4, 8)]
    first, second = (cell(x, state, training=True)[0] for _ in range(2))
    assert_close(first, second, 0)
    assert private._KeepsDropoutMasks.__name__ == "DropoutRNNCell"
    cell.reset_dropout_mask()
    assert np.abs(cell(x, state, training=True)[0] - first).max() > 1e-2


def test_what_an_rnn_needs_of_a_cell():
    class Around(keras.Layer):
        def __init__(self, cell):
            super().__init__()
            self.cell, self.built = cell, True
            private.pass_for_cell(self, cell)

        def call(self, x, states):
            return self.cell(x, states)

    cell, x = L.LSTMCell(3), normal(2, 4, 2)
    expected = L.RNN(cell)(x)
    assert_close(L.RNN(Around(cell))(x), expected)


def test_a_symbolic_call_may_leave_the_mask_to_the_real_one():
    class Late(keras.Layer):
        def call(self, x):
            return x + 0

        def compute_mask(self, x, mask=None):
            return None if comes_later(x) else x[..., 0] > 0

    x = keras.Input((None, 1))
    model = keras.Model(x, L.GlobalAveragePooling1D()(Late()(x)))
    assert_close(model(np.array([[[2.0], [-8.0]]])), [[2]])


def test_one_layer_keeps_keras_from_compiling_its_model(gpu):
    model = keras.Sequential([keras.Input((2,)), L.Dense(1)])
    model.compile()
    assert model.jit_compile
    model.layers[0].supports_jit = False
    model.compile()
    assert not model.jit_compile


def test_a_config_can_take_the_place_of_another_in_a_graph():
    x = keras.Input((2,))
    config = keras.Model(x, L.Dense(1, name="old")(x)).get_config()
    new = keras.saving.serialize_keras_object(L.Dense(3))
    config["layers"][1] = model_copy.in_place_of(config["layers"][1], new)
    assert keras.Model.from_config(config).get_layer("old").output.shape == (None, 3)


def test_a_put_off_initializer_runs_eagerly_after_those_before_it():
    def second(shape, dtype):
        assert weights_have_values()
        return tf.convert_to_tensor(first) + 1

    with keras.StatelessScope():
        first = keras.Variable("ones", ())
        later = keras.Variable(second, ())
    assert float(later) == 2


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called on layer")
def test_the_default_build_records_the_shape_and_leaves_the_sublayers():
    class Block(keras.Layer):
        def call(self, x):
            return self.dense(x)

    layer = Block()
    layer.dense = L.Dense(2)
    layer.build((None, 3))
    assert (built_shape(layer), fully_built(layer)) == ((None, 3), False)
    finish_building(layer)
    assert layer.dense.kernel.shape == (3, 2)


def test_a_graph_can_be_replayed_through_its_inner_models():
    x, shared = keras.Input((2,)), L.Identity(name="a")
    inner = keras.Sequential([shared, L.Identity(name="b")])
    model = keras.Model(x, shared(inner(x)))

    def step(call, value_of):
        return [value_of(call.inputs[0]) + call.operation.name]

    assert private.replay(model, [">"], step) == [">aba"]


def test_a_softmax_leaves_its_logits_for_the_loss():
    y = private.with_logits(tf.identity, keras.activations.softmax(tf.constant([[40.0, 0]])))
    assert_close(keras.losses.sparse_categorical_crossentropy(np.array([1]), y), [40])


def test_a_rebuilt_graph_keeps_its_ragged_inputs():
    x = keras.Input((None,), ragged=True)
    model = keras.Model(x, L.Identity()(x))
    assert is_graph(model)
    assert not is_graph(keras.Model())
    assert model_copy.rebuild(model, lambda layer: layer, {}).input.ragged


def test_normalization_computes_with_copies_of_its_weights():
    layer, copy, x = L.Normalization(), L.Normalization(), 3 + normal(8, 2)
    layer.adapt(x)
    copy.build(x.shape)
    model_copy.copy_state(layer, copy, {})
    assert_close(copy(x), layer(x))


def test_the_call_in_progress_can_be_read():
    seen = []

    class Spy(keras.Layer):
        def call(self, x):
            seen.append(private.fit_has_class_weight())
            return x

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((1,)), L.Dense(1), Spy()])
    model.compile("sgd", "mse")
    x = np.ones((1, 1))
    callback = keras.callbacks.LambdaCallback(on_train_end=lambda logs: model(x))
    for run, expected in [
        (lambda: model(x), False),
        (lambda: model.predict(x, verbose=0), False),
        (lambda: model.fit(x, x, class_weight={1: 2}, verbose=0), True),
        (lambda: model.fit(x, x, class_weight={1: 2}, callbacks=[callback], verbose=0), False),
    ]:
        run()
        assert seen[-1] == expected


def test_a_symbolic_tensor_shows_what_it_was_computed_from():
    x = first = keras.Input((None, 2), ragged=True)
    shared, add = L.LayerNormalization(), L.Add()
    for _ in range(40):  # 2 ** 40 paths
        x = add([shared(x), shared(x)])
    tensors, operations = private.upstream([x], stop=lambda _: False)
    assert not x.ragged
    assert any(y is first for y in tensors)
    assert len(operations) == 121
    assert private.upstream([x], stop=lambda _: True) == ([x], [add])


def test_keras_s_own_xla_and_cudnn_can_be_turned_off_for_a_while():
    model = keras.Sequential([keras.Input((2, 2)), L.GRU(1)])
    model.layers[0].supports_jit = True
    model.compile(jit_compile=True)
    with private.without_jit_compile(model), private.without_cudnn(model):
        assert (model.jit_compile, model.layers[0].use_cudnn) == (False, False)
    assert (model.jit_compile, model.layers[0].use_cudnn) == (True, "auto")


def test_a_layers_own_attributes_can_be_told_from_keras_s():
    layer = keras.Layer()
    layer.table = {"a": 1}
    own = private.own_attributes(layer)
    assert own.keys() == {"table", *private._SETTINGS}
    assert private.is_plain_dict(own["table"])


def test_the_call_that_gave_a_symbolic_tensor():
    x = keras.Input((2,))
    call = call_that_gave(keras.ops.not_equal(x, 3))
    assert (type(call.operation).__name__, call.args[1], call.inputs[0] is x) == (
        "NotEqual",
        3,
        True,
    )
    assert call_that_gave(x).inputs == []
