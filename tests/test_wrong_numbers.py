"""Inputs that could give a wrong number with no error, by the kind of fault."""

import contextlib
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfops
from tests.conformance.layers import EDGES
from tests.helpers import assert_close, flat, normal, rows
from tfops import raw
from tfops.layers import PerStep, SequenceConv, SequencePool, SpectralNorm, TreeConv

pytestmark = pytest.mark.usefixtures("op_by_op")

Invalid = tf.errors.InvalidArgumentError
MILLION = 10**6


def one_row(values):
    return tf.RaggedTensor.from_row_lengths(values, [len(values)])


def gradients(function, sources, upstream=None):
    with tf.GradientTape() as tape:
        tape.watch([x for x in sources if isinstance(x, tf.Tensor)])
        y = flat(function())
    return [y, *map(tf.convert_to_tensor, tape.gradient(y, sources, upstream))]


class TestLongSums:
    @pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
    @pytest.mark.parametrize("kind", [SequenceConv, TreeConv])
    def test_a_bias_in_half_precision(self, kind, policy):
        layer, x = kind(8, 1, dtype=policy), rows([256] * 64, 2)
        x = x if kind is SequenceConv else [x, tf.ragged.range([256] * 64) - 1]
        layer(x)
        _, d_bias = gradients(lambda: tf.cast(layer(x).values, "float32") / 64, [layer.bias])
        assert_close(d_bias, np.full(d_bias.shape, 256), 0)

    @pytest.mark.parametrize(("kind", "scale"), [("average", 1), ("sum", 1e6), ("sqrt", 1e3)])
    def test_pooling(self, kind, scale):
        x = tf.RaggedTensor.from_row_lengths(tf.fill([MILLION + 3, 2], 0.1), [2, 0, MILLION, 1])
        assert_close(raw.sequence_pool(x, kind)[2] / (0.1 * scale), [1, 1])

    @pytest.mark.slow
    def test_more_ties_than_float32_can_count_one_by_one(self):
        values = tf.zeros([2**24 + 2**20, 1])
        _, d_x = gradients(lambda: raw.sequence_pool(one_row(values), "max"), [values])
        assert_close(d_x[0] * len(values), [1])

    @pytest.mark.parametrize("portable", [False, True])
    @pytest.mark.slow
    def test_a_star_whose_points_have_children(self, portable):
        half = MILLION // 2
        parents = one_row(np.concatenate([[-1], np.zeros(half, int), np.arange(1, half + 1)]))
        x, filter = np.full((MILLION + 1, 1), 0.1), np.ones((1, 3, 1))
        with tfops.without_xla() if portable else contextlib.nullcontext():
            found, exact = (
                raw.ragged_tree_conv(one_row(x.astype(dtype)), parents, filter, max_depth=3).values
                for dtype in ("float32", "float64")
            )
        # The three coefficients sum to 1 + p * side * (1 - side), and p averages a half.
        assert_close(exact[0] / (0.1 * half), [2 * (1 + 1 / 9)])
        assert_close(found, exact)

    def test_the_gradients_of_a_bias_a_padding_and_a_filter(self):
        layer = SequenceConv(1, 2, padding_trainable=True, kernel_initializer="ones")
        x = tf.RaggedTensor.from_row_lengths(tf.ones([MILLION, 1]), np.ones(MILLION, int))
        layer(x[:1])
        _, d_kernel, *others = gradients(lambda: 0.1 * layer(x), layer.trainable_variables)
        for gradient in (d_kernel[0], *others):
            assert_close(gradient / 1e5, np.ones(gradient.shape))

    @pytest.mark.parametrize("depth", [2, 3])
    @pytest.mark.slow
    def test_the_gradient_of_a_trees_narrow_filter(self, depth):
        x = tf.RaggedTensor.from_row_lengths(tf.ones([MILLION, 1]), [2] * (MILLION // 2))
        parents, filter = x.with_values(np.tile([-1, 0], MILLION // 2)), tf.ones([1, 3, 1])

        def gradient(count):
            def run():
                return 0.1 * raw.ragged_tree_conv(
                    x[:count], parents[:count], filter, max_depth=depth
                )

            return gradients(run, [filter])[1] / count

        assert_close(gradient(MILLION // 2) / gradient(1), np.ones((1, 3, 1)))


class TestUnevenValues:
    """On wide layers and large batches, where a fast transform would spread rounding errors."""

    @pytest.mark.parametrize("training", [False, True])
    def test_a_spike_changes_no_step_that_does_not_read_it(self, training):
        values, kernel = normal(20_000, 64), normal(3, 64, 64)
        values[:, 1], kernel[:, 1] = 1e6, 1e-6 * kernel[:, 1]
        layer = SequenceConv(64, 3, kernel_initializer=keras.initializers.Constant(kernel))
        before = layer(one_row(values), training=training).values.numpy()
        values[41, 0] = 1e7
        after = layer(one_row(values), training=training).values.numpy()
        assert np.flatnonzero((after != before).any(1)).tolist() == [40, 41, 42]

    def test_a_spike_in_the_gradient_reaches_only_the_steps_that_were_read(self):
        x, filter, g = rows([20_000], 64), normal(3 * 64, 64), normal(20_000, 64, seed=1)
        g[:, 1], filter[:, 1] = 1e6, 1e-6 * filter[:, 1]

        def d_x():
            return gradients(lambda: raw.sequence_conv(x, filter, padding="same"), [x.values], g)[1]

        before = d_x()
        g[41, 0] = 1e7
        assert np.flatnonzero(np.any(d_x() != before, 1)).tolist() == [40, 41, 42]

    def test_a_window_of_zeros_gives_its_bias_no_gradient_under_relu(self):
        layer, values = SequenceConv(64, 3, activation="relu"), normal(20_016, 64)
        values[:5] = values[6:16] = 0
        x = tf.RaggedTensor.from_row_lengths(values, [16, 20_000])
        layer(x)
        y, d_bias = gradients(lambda: layer(x).values[:16], [layer.bias])
        active = (values[5] @ layer.kernel.numpy() > 0).sum()
        assert (np.count_nonzero(y), d_bias.numpy().sum()) == (active, active)


class TestUnreadValues:
    @pytest.mark.parametrize(
        ("options", "steps", "expected"),
        [
            ({"padding": "valid"}, [[1, 2, 3], [math.nan]], [1, 2, 3]),
            ({"padding": "valid", "strides": 4}, [[1, 2, 3, math.inf]], [1, 2, 3]),
            ({"context_start": 1}, [[math.nan, 2, 3]], [5, 3, 0]),
            ({"context_start": -1, "dilation_rate": 2}, [[math.nan], [1, 2]], [1, 2, 0]),
        ],
    )
    def test_steps(self, options, steps, expected):
        layer, x = SequenceConv(1, 3, **options), tf.ragged.constant(steps, "float32")[..., None]
        layer(x)
        assert_close(gradients(lambda: layer(x), [layer.kernel])[1][:, 0, 0], expected, 0)

    def test_rows_of_the_padding(self):
        x, filter, padding = one_row([[2.0]]), tf.ones([2, 1]), tf.constant([[math.nan], [3.0]])
        options = {"context_length": 2, "dilation": 2}
        found = gradients(lambda: raw.sequence_conv(x, filter, padding, **options), [filter])
        assert_close(found[1], [[2], [3]], 0)


class TestNoSteps:
    @pytest.mark.parametrize("way", ["eager", "graph", "stateless"])
    @pytest.mark.parametrize("form", ["masked", "ragged"])
    @pytest.mark.slow
    def test_a_wrapped_layers_state_gradients_and_losses(self, form, way):
        inner = [L.Dense(2, activity_regularizer="l2"), L.BatchNormalization()]
        layer = PerStep(keras.Sequential(inner))
        layer.build((None, None, 2))
        before = layer.get_weights()

        def run(x, mask):
            if way != "stateless":
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(flat(layer(x, mask=mask, training=True))) + sum(
                        layer.losses
                    )
                return loss, tape.gradient(loss, layer.trainable_variables)
            variables = (layer.trainable_variables, layer.non_trainable_variables)
            _, state, losses = layer.stateless_call(
                *variables, x, mask=mask, training=True, return_losses=True
            )
            for variable, value in zip(variables[1], state, strict=True):
                variable.assign(value)
            return sum(losses), []

        run = tf.function(run) if way == "graph" else run
        empty = (
            (tf.ones([2, 3, 2]), tf.zeros([2, 3], "bool"))
            if form == "masked"
            else (rows([0], 2), None)
        )
        for result in tf.nest.flatten(run(*empty)):
            assert not np.any(result)
        for pair in zip(layer.get_weights(), before, strict=True):
            assert_close(*pair, 0)
        assert run(rows([3], 2), None)[0] != 0
        assert np.all(inner[1].moving_mean.numpy() != 0)

    def test_the_loss_of_a_layer_with_no_weights(self):
        class Penalty(keras.Layer):
            def call(self, x):
                self.add_loss(tf.reduce_mean(x * x))
                return x

        layer = PerStep(Penalty())
        layer(rows([0, 0], 2))
        assert_close(layer.losses, [0], 0)


class TestMasksOnTrees:
    @pytest.mark.parametrize("validate", [True, False])
    @pytest.mark.parametrize(
        ("form", "ids"),
        [
            (tf.ragged.constant, [1, 0, 2, 3]),
            (tf.ragged.constant, [0, 1, 2, 3]),
            (tf.ragged.constant, [1, 2, 3, 0]),
            (tf.constant, [1, 0, 2, 3]),
        ],
    )
    def test_a_dropped_node_is_refused(self, form, ids, validate):
        nodes = L.Embedding(4, 2, mask_zero=True)(form([[1, 1, 1, 1], ids]))
        with pytest.raises(Invalid, match=r"`mask` must drop only padding.*tree 1"):
            TreeConv(2, validate=validate)([nodes, form([[-1, 0, 0, 1]] * 2)])

    def test_with_an_edge_set(self):
        nodes = L.Embedding(4, 2, mask_zero=True)(tf.constant([[1, 0, 2]]))
        with pytest.raises(Invalid, match=r"unmasked nodes.*2 nodes and 2 edges"):
            TreeConv(2)([nodes, EDGES[:1]])


class TestSizes:
    @pytest.mark.parametrize("shape", [(2**26, 0), (0, 2**28 + 1)], ids=str)
    @pytest.mark.slow
    def test_a_served_masked_model(self, shape, tmp_path):
        layers = [L.Embedding(2, 1, mask_zero=True), SequenceConv(1, 3, strides=2), SequencePool()]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
        tfops.export_saved_model(model, tmp_path)
        loaded, ids = tf.saved_model.load(tmp_path), tf.zeros(shape, "int32")
        message = rf"at most 16777216 rows.*268435456 steps.*{shape[0]}\W+rows of\W+{shape[1]}"
        with pytest.raises(Invalid, match=message):
            loaded.serve(ids)
        with pytest.raises(ValueError, match=message):
            model(ids)

    def test_a_mask_with_too_many_steps(self):
        x, mask = tf.zeros([1, 2**28 + 1, 0]), tf.ones([1, 2**28 + 1], "bool")
        with pytest.raises(ValueError, match="1 rows of 268435457 steps"):
            SequencePool()(x, mask=mask)

    def test_ragged_rows(self):
        splits = tf.zeros([2**24 + 2], "int32")
        x = tf.RaggedTensor.from_row_splits(tf.zeros([0, 1]), splits, validate=False)
        with pytest.raises(Invalid, match=r"`x` must have at most 16777216 rows.*16777217"):
            raw.sequence_pool(x, "sum")

    def test_padded_trees(self):
        filter = tf.ones([1, 3, 1, 1])
        with pytest.raises(ValueError, match=r"`nodes` must have at most.*0 rows of 268435457"):
            raw.tree_conv(tf.zeros([0, 2**28 + 1, 1]), tf.zeros([0, 0, 2], "int32"), filter)
        lengths = [2**15] + [0] * 2**14
        edges = tf.RaggedTensor.from_row_lengths(tf.ones([2**15, 2], "int32"), lengths)
        with pytest.raises(Invalid, match=r"`edge_set` must have at most.*16385 rows of 32768"):
            raw.ragged_tree_conv(rows(lengths, 1), None, filter, edge_set=edges)


class TestMessages:
    BIG = 2**32 + 3

    @pytest.mark.slow
    def test_served_row_splits(self, tmp_path):
        x = keras.Input((None, 1), ragged=True, name="x")
        tfops.export_saved_model(keras.Model(x, SequencePool()(x)), tmp_path)
        loaded, splits = tf.saved_model.load(tmp_path), tf.constant([0, self.BIG])
        with pytest.raises(Invalid, match=rf"\[0 {self.BIG}\]"):
            loaded.signatures["serving_default"](x_values=tf.ones([3, 1]), x_row_splits=splits)

    @pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
    @pytest.mark.slow
    def test_ids_and_labels(self, wrap):
        x, filter = rows([3], 1), tf.ones([1, 3])
        edges, parents = np.array([[[1, 2], [1, self.BIG]]]), one_row(np.array([-1, 0, -self.BIG]))
        labels = tf.RaggedTensor.from_row_splits(tf.ones([3]), [0, self.BIG], validate=False)
        for call, shown in [
            (lambda: raw.ragged_tree_conv(x, parents, filter), rf"parent\W+-{self.BIG}"),
            (
                lambda: raw.ragged_tree_conv(x, None, filter, edge_set=edges),
                rf"1\W+to\W+{self.BIG}",
            ),
            (lambda: tfops.PerStepLoss("mse")(labels, x), rf"0 +{self.BIG}"),
        ]:
            with pytest.raises(Invalid, match=shown):
                wrap(call)()


def test_the_declared_dtype_follows_the_activation():
    layer, x = SequenceConv(2, 1, dtype="mixed_float16", activation=L.LeakyReLU()), rows([1], 2)
    assert layer(keras.Input((None, 2))).dtype == layer(x).dtype == "float32"


@pytest.mark.parametrize("activation", ["glu", lambda x: x[..., :1], L.Activation("glu")], ids=type)
def test_declared_shapes_follow_the_activation(activation):
    x, parents = rows([3], 2), one_row([-1, 0, 0])
    symbolic = [
        keras.Input((None, 2), ragged=True),
        keras.Input((None,), dtype="int32", ragged=True),
    ]
    for layer in (
        SequenceConv(8, 3, activation=activation),
        SpectralNorm(SequenceConv(8, 3, activation=activation)),
    ):
        assert layer(symbolic[0]).shape[2:] == tuple(layer(x).shape[2:]) != (8,)
    layer = TreeConv(6, 8, activation=activation)
    assert layer(symbolic).shape[2:] == tuple(layer([x, parents]).shape[2:]) != (6, 8)
    assert layer.kernel.shape == (2, 3, 6, 8)


@pytest.mark.parametrize("masked", [False, True])
def test_an_activity_loss_on_spectral_norm_covers_the_real_steps(masked):
    l1 = keras.regularizers.L1(1.0)
    layer = SpectralNorm(SequenceConv(2, 3), activity_regularizer=lambda x: l1(x + 1))
    x = rows([3, 0, 1], 2)
    expected = np.abs(layer(x).values + 1).sum() / 3
    layer(x.to_tensor(), mask=tf.sequence_mask([3, 0, 1])) if masked else layer(x)
    assert_close(layer.losses, [expected])


def test_an_activity_loss_on_a_ragged_shuffle():
    layer, x = tfops.layers.ShuffleChannel(2, activity_regularizer="l1"), rows([3, 0, 1], 4)
    layer(x)
    assert_close(layer.losses, [0.01 * np.abs(x.values).sum() / 3])
    assert isinstance(layer.activity_regularizer, keras.regularizers.L1)
