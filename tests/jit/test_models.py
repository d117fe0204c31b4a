"""A model trains, evaluates and predicts under `tfops.jit` as it does plain."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K

import tfops
from tests.axes import added
from tests.helpers import assert_close, compiled_kernels, saved_graph
from tfops import layers as L

pytestmark = pytest.mark.slow
WORDS, WIDTH, CLASSES = 12, 4, 3


def nested_block():
    layers = [K.Dense(WIDTH, use_bias=False), K.BatchNormalization(), K.Activation("tanh")]
    return L.PerStep(keras.Sequential(layers))


def down_and_up(x, _):
    return x + L.SequenceConvTranspose(WIDTH, 3, 2)([L.SequenceConv(WIDTH, 3, strides=2)(x), x])


# Each keeps the steps and the width.
BLOCKS = [
    lambda x, _: L.SequenceConv(WIDTH, 3, activation="tanh", activity_regularizer="l1")(x),
    lambda x, _: L.SpectralNorm(L.SequenceConv(WIDTH, 2, padding="causal", dilation_rate=2), 1)(x),
    lambda x, _: L.SequenceConv(WIDTH, 3, groups=WIDTH, padding_trainable=True)(x),
    lambda x, _: x * L.SequenceSoftmax()(x),
    lambda x, _: K.Add()([x, L.SequenceWindowPool(3, 1, "same")(x)]),
    lambda x, _: x - L.SequenceExpand()([L.SequencePool("mean")(x), x]),
    lambda x, _: L.SequenceGroupNorm(2)(x),
    lambda x, _: L.PerStep(K.LayerNormalization())(K.Activation("gelu")(x)),
    lambda x, _: nested_block()(x),
    lambda x, _: L.PerStep(K.Dense(WIDTH))(K.Concatenate()([x, x * x])),
    lambda x, _: x + L.PerStep(K.Embedding(64, WIDTH))(L.SequencePositions()(x)),
    lambda x, _: L.OnPadded(K.MultiHeadAttention(1, 2))(x, x),
    lambda x, _: L.OnPadded(K.GRU(WIDTH, return_sequences=True))(x),
    down_and_up,
    lambda x, parents: L.TreeConv(WIDTH, max_depth=3, activation="tanh")([x, parents]),
    lambda x, parents: L.TreeCoding()([x, parents]) + L.TreeParent()([x, parents]),
    lambda x, parents: L.TreeLSTM(WIDTH)([x, parents]),
]
POOLS = [
    lambda x, _: L.SequencePool("sqrt")(L.SequenceWindowPool(2, pool_type="mean")(x)),
    lambda x, _: K.Flatten()(L.SequenceTopK(2, mask_filler=False)(x)),
    lambda x, _: L.SequenceConvPool(WIDTH, 2, strides=3)(x),
    lambda x, parents: L.TreePool("three_way")([x, parents]),
]


def random_model(seed):
    """Three blocks, and an output for each step and for each row. Six seeds use every block."""
    keras.utils.set_random_seed(seed)
    order = np.random.default_rng(seed // 6).permutation(len(BLOCKS) + 1) % len(BLOCKS)
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = K.Embedding(WORDS, WIDTH, embeddings_initializer="he_normal")(ids)
    for i in order.reshape(6, 3)[seed % 6]:
        x = BLOCKS[i](x, parents)
    # Every model reads the parents, since Keras wants each input to be used.
    pooled = K.Concatenate()([POOLS[seed % 4](x, parents), L.TreePool("sum")([x, parents])])
    steps = L.PerStep(K.Dense(CLASSES, "softmax"), name="steps")(x)
    return keras.Model([ids, parents], [steps, K.Dense(1, name="rows")(pooled)])


def random_data(seed, count=12):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 8, count)
    steps = np.concatenate([np.arange(n) for n in lengths])

    def ragged(values):
        return tf.RaggedTensor.from_row_lengths(values, lengths)

    # The last word is never used, so its vector must not change.
    x = [rng.integers(0, WORDS - 1, len(steps)), rng.integers(-1, steps)]
    labels = ragged(rng.integers(-1, CLASSES, len(steps)).astype("int32"))
    weights = rng.uniform(0.5, 2, count).astype("float32")
    per_step = ragged(rng.uniform(0.5, 2, len(steps)).astype("float32"))
    y = [labels, rng.normal(size=(count, 1)).astype("float32")]
    return [ragged(x.astype("int32")) for x in x], y, [per_step if seed % 2 else weights, weights]


def compiled(model, **options):
    loss = tfops.PerStepLoss(keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
    metrics = [[tfops.PerStepMetric("accuracy")], ["mae"]]
    # Without the clip one stack diverges, to a loss of 1e12, where rounding decides the weights.
    optimizer = keras.optimizers.SGD(0.02, momentum=0.9, global_clipnorm=50)
    model.compile(optimizer, [loss, "mse"], weighted_metrics=metrics, **options)
    return model


def assert_all_close(found, expected, tolerance=2e-4):
    for pair in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        assert_close(*pair, tolerance)


@added(seed=range(24))
@pytest.mark.full
@pytest.mark.long
def test_a_random_stack_trains_as_it_does_plain(seed):
    x, y, weights = random_data(seed)

    def trained(wrap):
        model = compiled(wrap(random_model(seed)))
        unused = model.layers[1].get_weights()[0][-1]
        history = model.fit(x, y, 4, 2, sample_weight=weights, shuffle=False, verbose=0).history
        assert_close(model.layers[1].get_weights()[0][-1], unused, 0)
        return history, model.get_weights(), model.optimizer.variables

    assert_all_close(trained(tfops.jit), trained(lambda model: model))


IDS = tf.ragged.constant([[1, 2, 3], [], [4, 1], [2], [3, 3, 1, 2], [1]])
TAGS = IDS % 2


def tagger(wrap=lambda model: model, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    layers = [
        K.Embedding(5, 4),
        L.SequenceConv(2, 3, use_bias=False),
        L.PerStep(K.BatchNormalization()),
    ]
    model = keras.Sequential([keras.Input((None,), dtype="int32", ragged=True), *layers])
    loss = tfops.PerStepLoss(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.compile(optimizer, loss, metrics=[tfops.PerStepMetric("accuracy")], **options)
    return wrap(model)


@pytest.mark.long
@pytest.mark.full
def test_each_of_keras_s_loops_with_several_steps_in_an_execution(tmp_path):
    def results(wrap):
        model = tagger(wrap, steps_per_execution=2)
        saving = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras")
        options = {"validation_data": (IDS, TAGS), "callbacks": [saving], "shuffle": False}
        found = [model.fit(IDS, TAGS, 2, verbose=0, **options).history]
        found += [model.predict(IDS, 2, verbose=0), model.predict_on_batch(IDS[:2])]
        found += [model.test_on_batch(IDS[:2], TAGS[:2]), model.train_on_batch(IDS[:2], TAGS[:2])]
        return found, keras.saving.load_model(tmp_path / "best.keras").get_weights()

    assert_all_close(results(tfops.jit), results(lambda model: model))


@pytest.mark.parametrize("policy", ["mixed_float16"], indirect=True)
@pytest.mark.long
def test_mixed_precision_with_loss_scaling(policy):
    def trained(wrap):
        model = tagger(wrap, optimizer=keras.optimizers.SGD(0.01))
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        losses = [model.train_on_batch(IDS, TAGS)[0] for _ in range(12)]
        assert losses[-1] < losses[0]
        return model.get_weights()

    assert_all_close(trained(tfops.jit), trained(lambda model: model), 5e-2)


def test_a_bad_batch_leaves_the_model_as_it_was_and_a_new_compile_counts():
    model = tagger(tfops.jit)
    assert tfops.jit(model) is model
    model.train_on_batch(IDS, TAGS)
    before = [x.numpy() for x in (*model.weights, *model.optimizer.variables)]
    for x, y, message in [
        (IDS + 1, TAGS, "An index in .*embedding.* below 5"),
        (IDS, TAGS + 1, "A label"),
        (IDS, TAGS[::-1], "`y_true` must have the rows and steps"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            model.train_on_batch(x, y)
        assert_all_close([*model.weights, *model.optimizer.variables], before, 0)
    model.compile(keras.optimizers.SGD(0.0), tfops.PerStepLoss(lambda y, x: x[:, 0] * 0 + 7))
    assert model.train_on_batch(IDS, TAGS, return_dict=True)["loss"] == pytest.approx(7)


def test_files_exports_and_copies_hold_no_trace_of_it(tmp_path):
    configs = []
    for name, wrap in [("plain", lambda model: model), ("jit", tfops.jit)]:
        keras.utils.clear_session(free_memory=False)
        model = tagger(wrap)
        model.make_train_function(), model.make_predict_function()
        model.save(tmp_path / f"{name}.keras")
        with zipfile.ZipFile(tmp_path / f"{name}.keras") as archive:
            configs.append(len(archive.read("config.json")))
    assert configs[0] == configs[1]
    tfops.export_saved_model(model, tmp_path / "export")
    assert compiled_kernels(saved_graph(tmp_path / "export")) == set()
    assert tfops.add_spectral_norm(model)(IDS).shape == model(IDS).shape


class Adversarial(keras.Model):
    """An unbuilt subclass, with a step of its own that draws random numbers."""

    def __init__(self):
        super().__init__()
        self.embed, self.drop = K.Embedding(5, 4), L.PerStep(K.Dropout(0.5))
        self.pool, self.score = L.SequencePool("mean"), K.Dense(1)

    def call(self, x, training=None):
        return self.score(self.pool(self.drop(self.embed(x), training=training)))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - 1) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"own": loss}


def test_a_subclass_with_its_own_step():
    model = tfops.jit(Adversarial())
    model.compile(keras.optimizers.SGD(0.2, global_clipnorm=1))
    losses = model.fit(IDS, np.ones(6), 6, 10, verbose=0).history["own"]
    assert losses[-1] < 0.1 * losses[0]


def test_a_lost_mask_is_still_refused():
    ids = keras.Input((None,), dtype="int32")
    x = K.Embedding(5, 4, mask_zero=True)(ids)
    model = tfops.jit(keras.Model(ids, L.SequencePool()(x + L.SequenceConv(4, 3)(x))))
    with pytest.raises(ValueError, match="must keep the mask"):
        model.predict_on_batch(np.array([[1, 0]]))
