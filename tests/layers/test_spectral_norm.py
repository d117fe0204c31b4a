import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.helpers import assert_close, differences, flat, normal, rows
from tfops.layers import PerStep, SequenceConv, SpectralNorm, TreeConv

pytestmark = pytest.mark.usefixtures("op_by_op")

EYE = np.eye(2, dtype="float32")


def dense(matrix, **options):
    def initializer(shape, dtype):
        return tf.constant(np.asarray(matrix), dtype)

    return L.Dense(np.shape(matrix)[1], use_bias=False, kernel_initializer=initializer, **options)


def norm(weight, axes=(-1,)):
    weight = np.moveaxis(np.asarray(weight, "float64"), axes, range(len(axes)))
    return np.linalg.norm(weight.reshape(np.prod(weight.shape[: len(axes)], dtype=int), -1), 2)


def x64(*shape):
    return tf.constant(normal(*shape, dtype="float64"))


IDS = tf.constant([[0, 3, 1], [2, 4, 4]])
NODES = rows([3, 2], 3, dtype="float64")
RECURRENT = {"kernel": (-1,), "recurrent_kernel": (-1,)}
SEPARABLE = {"depthwise_kernel": (-2, -1), "pointwise_kernel": (-1,)}
# name: (the layer, the arguments of its call, the output axes of each weight)
KINDS = {
    "Dense": (lambda: L.Dense(3), [x64(2, 4)], {"kernel": (-1,)}),
    "EinsumDense": (
        lambda: L.EinsumDense("abc,dce->abde", (2, 3, 2)),
        [x64(2, 2, 4)],
        {"kernel": (0, 2)},
    ),
    "EinsumDense to one number": (
        lambda: L.EinsumDense("abcd,cd->ab", (3,)),
        [x64(2, 3, 2, 2)],
        {"kernel": ()},
    ),
    "Conv1D": (lambda: L.Conv1D(3, 2), [x64(2, 4, 2)], {"kernel": (-1,)}),
    "Conv2D": (lambda: L.Conv2D(3, 2), [x64(2, 3, 3, 2)], {"kernel": (-1,)}),
    "Conv3D": (lambda: L.Conv3D(3, 2), [x64(1, 3, 3, 3, 2)], {"kernel": (-1,)}),
    "Conv1DTranspose": (lambda: L.Conv1DTranspose(3, 2), [x64(2, 3, 2)], {"kernel": (-2,)}),
    "Conv2DTranspose": (lambda: L.Conv2DTranspose(3, 2), [x64(2, 2, 2, 2)], {"kernel": (-2,)}),
    "Conv3DTranspose": (lambda: L.Conv3DTranspose(3, 2), [x64(1, 2, 2, 2, 2)], {"kernel": (-2,)}),
    "DepthwiseConv1D": (
        lambda: L.DepthwiseConv1D(3, depth_multiplier=2),
        [x64(2, 4, 2)],
        {"kernel": (-2, -1)},
    ),
    "DepthwiseConv2D": (
        lambda: L.DepthwiseConv2D(2, depth_multiplier=2),
        [x64(2, 3, 3, 2)],
        {"kernel": (-2, -1)},
    ),
    "SeparableConv1D": (lambda: L.SeparableConv1D(3, 3), [x64(2, 4, 2)], SEPARABLE),
    "SeparableConv2D": (lambda: L.SeparableConv2D(3, 2), [x64(2, 3, 3, 2)], SEPARABLE),
    "Embedding": (lambda: L.Embedding(5, 3), [IDS], {"embeddings": (-1,)}),
    **{
        kind.__name__: (
            lambda kind=kind: kind(2, recurrent_initializer="glorot_uniform"),
            [x64(2, 3, 3)],
            RECURRENT,
        )
        for kind in (L.SimpleRNN, L.GRU, L.LSTM)
    },
    **{
        kind.__name__: (
            lambda kind=kind: kind(2, recurrent_initializer="glorot_uniform"),
            [x64(2, 3), [x64(2, 2)] * states],
            RECURRENT,
        )
        for kind, states in ((L.SimpleRNNCell, 1), (L.GRUCell, 1), (L.LSTMCell, 2))
    },
    "MultiHeadAttention": (
        lambda: L.MultiHeadAttention(2, 2),
        [x64(2, 3, 3), x64(2, 4, 5)],
        {
            "query/kernel": (1, 2),
            "key/kernel": (1, 2),
            "value/kernel": (1, 2),
            "attention_output/kernel": (2,),
        },
    ),
    "SequenceConv": (lambda: SequenceConv(2, 2), [NODES], {"kernel": (-1,)}),
    "TreeConv": (
        lambda: TreeConv(2, 2),
        [[NODES, tf.ragged.constant([[-1, 0, 0], [1, -1]])]],
        {"kernel": (2, 3)},
    ),
}


def first_output(layer, arguments, **options):
    return flat(keras.tree.flatten(layer(*arguments, **options))[0])


@pytest.mark.parametrize("policy", ["float64"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_norm_gradient_and_stored_weight(kind, policy):
    make, arguments, axes = KINDS[kind]
    layer, plain = SpectralNorm(make()), make()
    layer(*arguments), plain(*arguments)
    stored = layer.layer.get_weights()
    index = {
        name: next(i for i, w in enumerate(layer.layer.weights) if w.path.endswith("/" + name))
        for name in axes
    }

    def by_svd(weights):
        """The plain layer's output, with each weight divided by its true norm."""
        weights = list(weights)
        for name, i in index.items():
            weights[i] = weights[i] / norm(weights[i], axes[name])
        plain.set_weights(weights)
        return first_output(plain, arguments).numpy()

    with tf.GradientTape() as tape:
        output = first_output(layer, arguments, training=True)
        loss = tf.reduce_sum(tf.sin(output))
    gradients = tape.gradient(loss, layer.layer.weights)

    assert_close(output, by_svd(stored), 1e-7)
    assert layer.sigma.keys() == axes.keys()
    for name, i in index.items():
        assert_close(layer.sigma[name], norm(stored[i], axes[name]), 1e-7)

        def loss_at(weight, i=i):
            return np.sin(by_svd([*stored[:i], weight, *stored[i + 1 :]])).sum()

        assert_close(gradients[i], differences(loss_at, stored[i]), 1e-6)
    for now, before in zip(layer.layer.get_weights(), stored, strict=True):
        np.testing.assert_array_equal(now, before)


@pytest.mark.parametrize("kind", ["Dense", "EinsumDense", "Conv2D", "Embedding"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_does_not_escape(kind, when):
    make, arguments, axes = KINDS[kind]
    [(name, axes)] = axes.items()
    inner, plain = make(), make()
    layer = SpectralNorm(inner)
    (inner if when == "before" else layer)(*arguments), plain(*arguments)
    inner.enable_lora(2, b_initializer=keras.initializers.RandomNormal(stddev=1.0))
    base = next(w for w in inner.weights if w.name == name)
    stored, b = base.numpy(), getattr(inner, f"lora_{name}_b")
    with tf.GradientTape() as tape:
        output = layer(*arguments, training=True)
        loss = tf.reduce_sum(tf.sin(output))
    gradient, start = tape.gradient(loss, b), b.numpy()

    def by_svd(value):
        b.assign(value)
        effective = np.asarray(getattr(inner, name))
        plain.weights[0].assign(effective / norm(effective, axes))
        return plain(*arguments).numpy().astype("float64")

    assert_close(output, by_svd(start))
    assert_close(gradient, differences(lambda x: np.sin(by_svd(x)).sum(), start, 1e-2), 2e-3)
    np.testing.assert_array_equal(base.numpy(), stored)


def test_gradient_flows_through_sigma():
    layer = SpectralNorm(dense(np.diag([4.0, 1.0])))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(EYE, training=True))
    assert_close(tape.gradient(loss, layer.layer.kernel), [[-0.0625, 0.25], [0.25, 0.25]])


def test_inference_is_normalised_before_and_after_training():
    model = keras.Sequential([keras.Input((16,)), SpectralNorm(L.Dense(12, use_bias=False))])
    assert_close(norm(model(np.eye(16))), 1)
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    model.fit(normal(64, 16), normal(64, 12), batch_size=8, epochs=2, verbose=0)
    assert_close(norm(model(np.eye(16))), 1, 1e-3)


@pytest.mark.parametrize("change", [lambda w: normal(16, 12), lambda w: -w])
@pytest.mark.parametrize("power_iterations", [None, 1])
def test_replaced_weights_are_normalised_at_once(change, power_iterations):
    layer = SpectralNorm(L.Dense(12, use_bias=False), power_iterations)
    layer.build((None, 16))
    weight = change(layer.layer.kernel.numpy())
    layer.layer.set_weights([weight])
    assert_close(layer(np.eye(16)), weight / norm(weight))


def test_a_zero_kernel_can_train():
    layer = SpectralNorm(dense(np.zeros((2, 2))))
    with tf.GradientTape() as tape:
        output = layer(EYE, training=True)
        loss = tf.reduce_sum(output * [1.0, 2.0])
    assert_close(output, np.zeros((2, 2)), 0)
    layer.layer.kernel.assign_sub(0.1 * tape.gradient(loss, layer.layer.kernel))
    assert_close(norm(layer(EYE)), 1)


def test_vectors_advance_only_when_trainable_and_training():
    layer = SpectralNorm(L.Dense(6))
    layer.build((None, 6))
    layer.layer.kernel.assign_add(0.02 * normal(6, 6))

    def advances(**options):
        before = [w.numpy() for w in layer.weights[:2]]
        layer(normal(1, 6), **options)
        return [
            not np.array_equal(w.numpy(), old)
            for w, old in zip(layer.weights, before, strict=False)
        ]

    assert [w.name for w in layer.non_trainable_weights] == ["u", "v"]
    assert advances() == advances(training=False) == [False, False]
    assert advances(training=True) == [True, True]
    layer.trainable = False
    assert advances(training=True) == [False, False]


def test_embedding_returns_floats_and_has_a_gradient():
    layer = SpectralNorm(L.Embedding(5, 3))
    with tf.GradientTape() as tape:
        output = layer(IDS)
    table = layer.layer.embeddings
    assert output.dtype == tf.float32
    assert_close(output, table.numpy()[IDS] / norm(table))
    assert np.abs(tape.gradient(output, table)).min() > 0


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"], indirect=True)
@pytest.mark.parametrize("scale", [1e-10, 1e-8, 1e-3, 100.0, 1e10])
def test_scale_and_precision(policy, scale):
    matrix = np.diag([4.0, 1.0]) * scale
    layer = SpectralNorm(dense(matrix))
    with tf.GradientTape() as tape:
        output = layer(EYE, training=True)
    assert output.dtype == policy.compute_dtype
    assert_close(output, np.diag([1, 0.25]), 1e-7)
    assert_close(tape.gradient(output, layer.layer.kernel) * scale, [[-0.0625, 0.25], [0.25, 0.25]])
    np.testing.assert_array_equal(layer.layer.kernel.numpy(), matrix.astype(policy.variable_dtype))


@pytest.mark.parametrize("scale", [1e-10, 1e-8, 1e10])
def test_random_weights_of_any_scale(scale):
    assert_close(norm(SpectralNorm(dense(normal(6, 4) * scale))(np.eye(6), training=True)), 1)


@pytest.mark.parametrize(
    ("limit", "expected", "gradient"),
    [(2.0, [2, 0.5], [[-0.125, 0.5], [0.5, 0.5]]), (8.0, [4, 1], np.ones((2, 2)))],
)
def test_max_norm_only_shrinks(limit, expected, gradient):
    layer = SpectralNorm(dense(np.diag([4.0, 1.0])), max_norm=limit)
    with tf.GradientTape() as tape:
        output = layer(EYE)
    assert_close(output, np.diag(expected))
    assert_close(tape.gradient(output, layer.layer.kernel), gradient)


def test_weight_names_and_axis_override():
    layer = SpectralNorm(L.GRU(3), weight_names=["recurrent_kernel"])
    layer.build((None, 2, 4))
    assert list(layer.sigma) == ["recurrent_kernel"]
    layer = SpectralNorm(L.Conv2D(3, 2), axis=(0, -2))
    layer.build((None, 4, 4, 2))
    assert_close(layer.sigma["kernel"], norm(layer.layer.kernel, (0, 2)))


def test_quantised_layers_are_refused():
    layer = SpectralNorm(L.Dense(4))
    layer.layer.build((None, 4))
    layer.layer.quantize("int8")
    with pytest.raises(ValueError, match=r"float weights.*quantised to int8"):
        layer(normal(1, 4))


def test_quantising_a_normalised_layer_is_refused_and_does_no_harm():
    layer = SpectralNorm(L.Dense(4))
    before = layer(normal(1, 4))
    with pytest.raises(NotImplementedError, match=r"float weights.*`remove_spectral_norm`"):
        layer.quantize("int8")
    assert_close(layer(normal(1, 4)), before, 0)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: SpectralNorm(L.LSTM(4, dropout=0.5, recurrent_dropout=0.5)),
        lambda: L.RNN(SpectralNorm(L.GRUCell(4, dropout=0.5))),
    ],
)
@pytest.mark.slow
def test_dropout_varies_from_call_to_call(make, graph):
    layer, x = make(), normal(4, 3, 8)
    layer(x)
    call = (
        tf.function(lambda training: layer(x, training=training))
        if graph
        else lambda training: layer(x, training=training)
    )
    assert np.abs(call(True) - call(True)).max() > 1e-2
    assert_close(call(False), call(False), 0)


def test_a_wrapped_cell_runs_like_a_wrapped_rnn():
    x, by_cell, whole = normal(2, 3, 4), L.RNN(SpectralNorm(L.LSTMCell(3))), SpectralNorm(L.LSTM(3))
    by_cell(x), whole(x)
    whole.set_weights(by_cell.get_weights())
    assert_close(by_cell(x), whole(x))


def test_stateful_rnn_keeps_its_state():
    layer, x = SpectralNorm(L.GRU(3, stateful=True)), normal(2, 6, 4)
    whole = layer(x)
    layer.reset_state()
    layer(x[:, :3])
    assert_close(layer(x[:, 3:]), whole)


@pytest.mark.filterwarnings("ignore:.*does not support masking")  # as for a bare GRU in Keras 3.16
def test_masks_pass_through():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            SpectralNorm(L.Embedding(5, 3, mask_zero=True)),
            SpectralNorm(L.Dense(3)),
            SpectralNorm(L.GRU(3)),
        ]
    )
    assert_close(model(np.array([[1, 2, 0, 0]])), model(np.array([[1, 2]])))


@pytest.mark.slow
def test_attention_takes_its_keywords_and_masks(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = L.Embedding(5, 4, mask_zero=True)(ids)
    attention = SpectralNorm(L.MultiHeadAttention(2, 2))
    y, _ = attention(query=x, value=x, use_causal_mask=False, return_attention_scores=True)
    keras.Model(ids, L.GlobalAveragePooling1D()(y)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(model(np.array([[1, 2, 0, 0]])), model(np.array([[1, 2]])))


class Block(keras.Layer):
    """A layer with sublayers and no `build`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = L.Dense(4, name="first"), L.Dense(2, name="second")

    def call(self, x):
        return self.second(self.first(x))


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called on layer 'block")
@pytest.mark.slow
def test_a_custom_layer_with_no_build(tmp_path):
    model = keras.Sequential([keras.Input((2, 3)), SpectralNorm(Block()), PerStep(Block())])
    model.save(tmp_path / "model.keras")
    copy = keras.saving.load_model(tmp_path / "model.keras", {"Block": Block})
    assert list(copy.layers[0].sigma) == ["first/kernel", "second/kernel"]
    assert_close(copy(normal(1, 2, 3)), model(normal(1, 2, 3)), 0)


class Lazy(keras.Model):
    """With no `build`, Keras first traces it in a scratch graph, and creates its weights later."""

    def __init__(self):
        super().__init__()
        self.dense = SpectralNorm(L.Dense(3, use_bias=False))

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize("way", ["eager", "predict"])
def test_in_a_subclassed_model_with_no_build(way):
    model, x = Lazy(), np.eye(4, dtype="float32")
    output = model(x) if way == "eager" else model.predict(x, verbose=0)
    assert_close(norm(output), 1)
    u, v, kernel = model.dense.get_weights()
    assert_close(v @ kernel @ u, norm(kernel))
    with keras.StatelessScope():  # its exit raises if an initializer failed, which Keras hides
        pass


def test_losses_and_state_pass_through_also_in_a_stateless_call():
    inner = dense(
        np.diag([4.0, 1.0]),
        activity_regularizer=keras.regularizers.L1(1.0),
        kernel_regularizer=keras.regularizers.L2(1.0),
    )
    layer, x = SpectralNorm(inner), np.ones((1, 2), "float32")
    layer(x), layer(x)
    assert_close(sorted(map(float, layer.losses)), [1.25, 17])

    before = layer.get_weights()
    other = [tf.constant([[2.0, 0.0], [1.0, 1.0]])]
    output, state, losses = layer.stateless_call(
        other, layer.non_trainable_variables, x, training=True, return_losses=True
    )
    expected = x @ other[0].numpy() / norm(other[0])
    assert_close(output, expected, 1e-3)
    assert_close(sorted(map(float, losses)), [expected.sum(), 6], 1e-3)
    assert np.abs(state[0] - before[0]).max() > 1e-2
    for now, old in zip(layer.get_weights(), before, strict=True):
        np.testing.assert_array_equal(now, old)


@pytest.mark.parametrize("policy", ["float64"], indirect=True)
@pytest.mark.parametrize("graph", [False, True])
def test_gradient_penalty(policy, graph):
    layer, x = SpectralNorm(L.Dense(3, activation="tanh", use_bias=False)), x64(2, 4)
    layer(x)

    def gradient():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = layer(x, training=True)
            penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
        return outer.gradient(penalty, layer.layer.kernel)

    def penalty(weight):
        weight = weight / norm(weight)
        return (((1 - np.tanh(x.numpy() @ weight) ** 2) @ weight.T) ** 2).sum()

    found = (tf.function(gradient) if graph else gradient)()
    assert_close(found, differences(penalty, layer.layer.kernel.numpy()), 1e-7)


@pytest.mark.slow
def test_eager_graph_and_xla_training_agree():
    results = []
    for options in ({"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [
                keras.Input((4, 2)),
                SpectralNorm(L.Conv1D(3, 2, activation="tanh"), operator_norm=True),
                L.Flatten(),
                SpectralNorm(L.Dense(2), 3),
            ]
        )
        start = model.get_weights()
        model.compile(keras.optimizers.SGD(0.1), "mse", **options)
        model.fit(normal(16, 4, 2), normal(16, 2), batch_size=4, shuffle=False, verbose=0)
        assert model.jit_compile == options.get("jit_compile", False)
        results.append(model.get_weights())
    for old, eager, graph, xla in zip(start, *results, strict=True):
        assert not np.array_equal(eager, old)
        assert_close(graph, eager)
        assert_close(xla, eager)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: L.Conv2D(1, 3, padding="same", kernel_initializer="ones"), (6, 6, 1)),
        (lambda: L.Conv2D(3, 3, strides=2), (5, 5, 2)),
        (lambda: L.Conv1D(2, 3, padding="causal", dilation_rate=2), (6, 2)),
        (lambda: L.Conv3D(2, 2), (3, 3, 3, 1)),
        (lambda: L.Conv2DTranspose(2, 3, strides=2, padding="same"), (3, 3, 2)),
        (lambda: L.DepthwiseConv2D(2, depth_multiplier=2), (3, 3, 2)),
        (lambda: L.SeparableConv2D(3, 2), (3, 3, 2)),
    ],
)
@pytest.mark.slow
def test_operator_norm_gives_a_gain_of_one(make, shape):
    basis = np.eye(np.prod(shape), dtype="float32").reshape(-1, *shape)
    explicit = SpectralNorm(make(), operator_norm=True)(basis)
    assert_close(norm(explicit, (0,)), 1, 1e-4)


@pytest.mark.parametrize("policy", ["float64"], indirect=True)
def test_operator_norm_gradient(policy):
    layer, plain = SpectralNorm(L.Conv1D(2, 2), operator_norm=True), L.Conv1D(2, 2)
    x, basis = x64(2, 3, 2), np.eye(6).reshape(6, 3, 2)
    plain(x)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(layer(x)))

    def by_svd(kernel):
        plain.kernel.assign(kernel)
        return np.sin(plain(x) / norm(plain(basis), (0,))).sum()

    kernel = layer.layer.kernel
    assert_close(tape.gradient(loss, kernel), differences(by_svd, kernel.numpy()), 1e-6)


def test_a_weight_whose_name_only_looks_like_loras():
    class Flora(keras.Layer):
        def build(self, shape):
            self.weight = self.add_weight((2, 2), "ones", name="flora_kernel")

        def call(self, x):
            return x @ self.weight

    assert_close(SpectralNorm(Flora())(tf.eye(2)), np.full((2, 2), 0.5))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_wrapped_cell_keeps_one_dropout_mask_for_a_sequence(stacked, wrap):
    options = {"kernel_initializer": "identity", "recurrent_initializer": "zeros", "dropout": 0.5}
    cells = [keras.layers.SimpleRNNCell(16, **options) for _ in range(1 + stacked)]
    cell = keras.layers.StackedRNNCells(cells) if stacked else cells[0]
    rnn, x = keras.layers.RNN(SpectralNorm(cell), return_sequences=True), tf.ones([4, 3, 16])
    rnn.build(x.shape)
    run = wrap(lambda: rnn(x, training=True))
    first, second = (run().numpy() > 0 for _ in range(2))
    assert (first == first[:, :1]).all()
    assert (first != second).any()
