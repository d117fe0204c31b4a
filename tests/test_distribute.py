import concurrent.futures
import contextlib
import functools
import json
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from examples import distributed
from tests.helpers import assert_close, normal, rows, run_python
from tfops import PerStepLoss
from tfops.layers import SequenceConv, SequencePool, SpectralNorm

pytestmark = [pytest.mark.long, pytest.mark.slow]


@pytest.fixture(scope="module")
def on_one_device():
    return distributed.train(tf.distribute.get_strategy()).get_weights()


@functools.cache
def mirrored():
    """One for the process: the collective ops of two strategies would collide."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def assert_replicas_agree(model):
    for weight in model.weights:
        first, second = weight.value.values
        np.testing.assert_array_equal(first.numpy(), second.numpy())


def test_mirrored_loop_on_ragged_batches(on_one_device):
    model = distributed.train(mirrored())
    keras.utils.set_random_seed(0)
    start = distributed.make_model().get_weights()
    for found, expected, old in zip(model.get_weights(), on_one_device, start, strict=True):
        assert_close(found, expected)
        assert np.abs(found - old).max() > 1e-3
    assert_replicas_agree(model)


def test_mirrored_fit_on_padded_batches():
    ids, models = (np.abs(normal(32, 6)) * 2).astype("int32"), []
    for strategy in (tf.distribute.get_strategy(), mirrored()):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = keras.Sequential(
                [
                    keras.Input((None,), dtype="int32"),
                    keras.layers.Embedding(10, 4, mask_zero=True),
                    SpectralNorm(SequenceConv(4, 3)),
                    SequencePool("average"),
                ]
            )
            model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(ids, normal(32, 4), batch_size=8, shuffle=False, verbose=0)
        models.append(model)
    for pair in zip(*(model.get_weights() for model in models), strict=True):
        assert_close(*pair)
    assert_replicas_agree(models[1])


def test_a_loss_over_steps_is_reported_as_on_one_device():
    ids, labels, found = np.tril(np.ones((8, 8), "int32")), normal(8, 8, 1), []
    for strategy in (tf.distribute.get_strategy(), mirrored()):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = [keras.layers.Embedding(2, 4, mask_zero=True), SequenceConv(1, 3)]
            model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
            model.compile(keras.optimizers.SGD(0.0), PerStepLoss("mse"))
        found.append(model.evaluate(ids, labels, batch_size=4, verbose=0))
        with pytest.raises(ValueError, match="`class_weight` of `fit`"):
            model.fit(ids, ids, class_weight={0: 2}, batch_size=4, verbose=0)
    assert_close(*found)


@pytest.mark.full  # the mirrored tests take the same path through tfops
def test_two_worker_processes(on_one_device, tmp_path):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        path = tmp_path / f"{index}.npz"
        run_python(
            distributed.__file__,
            "workers",
            "--weights",
            path,
            TF_CONFIG=config,
            no_proxy="127.0.0.1",
        )
        with np.load(path) as weights:
            return list(weights.values())

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for weights in pool.map(work, range(2)):
            for pair in zip(weights, on_one_device, strict=True):
                assert_close(*pair)


@pytest.mark.full  # the manual's page runs such a fit, and the next test compares one
def test_fit_on_ragged_batches_under_jit_equals_one_device():
    """The replicas get unequal numbers of steps, and in the last batch one gets no row."""
    ids = tf.ragged.constant(
        [[1, 2, 3, 4, 1], [2, 2], [], [3], [4], [1, 2], [3, 1, 1], [2], [4, 3]]
    )
    found = []
    for strategy in (tf.distribute.get_strategy(), mirrored()):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = [
                keras.Input((None,), dtype="int32", ragged=True),
                keras.layers.Embedding(5, 4),
                SpectralNorm(SequenceConv(2, 3, activation="softmax", kernel_regularizer="l2"), 1),
            ]
            model = tfops.jit(keras.Sequential(layers))
            loss, metric = (
                PerStepLoss("sparse_categorical_crossentropy"),
                tfops.PerStepMetric("acc"),
            )
            model.compile(keras.optimizers.AdamW(0.1, 0.1), loss, metrics=[metric])
        history = model.fit(ids, ids % 2, batch_size=4, shuffle=False, verbose=0).history
        found.append([*history.values(), *model.get_weights(), model.predict(ids, 4, verbose=0)])
    for pair in zip(*found, strict=True):
        assert_close(*pair, 1e-4)
    assert_replicas_agree(model)
    assert "call" not in vars(model)

    before = [x.numpy() for x in (*model.weights, *model.optimizer.variables)]
    good, bad = tf.ragged.constant([[1], [0], [1], [1]]), tf.ragged.constant([[1], [0], [1], [9]])
    for x, y in [(good, bad), (bad, good)]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"An index in|label"):
            model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        for pair in zip([*model.weights, *model.optimizer.variables], before, strict=True):
            assert_close(*pair, 0)


@pytest.mark.parametrize("wrap", [tfops.jit, lambda model: model], ids=["jit", "plain"])
def test_each_replica_keeps_its_own_activity_loss(wrap):
    ids, labels, found = np.tril(np.ones((4, 4), "int32")), normal(4, 4, 1), []
    for strategy in (tf.distribute.get_strategy(), mirrored()):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            conv = SequenceConv(
                1, 3, bias_initializer="ones", activity_regularizer=keras.regularizers.L2(1)
            )
            layers = [
                keras.Input((None,), dtype="int32"),
                keras.layers.Embedding(2, 4, mask_zero=True),
                conv,
            ]
            model = keras.Sequential(layers)
            model.compile(keras.optimizers.SGD(0.1), PerStepLoss("mse"))
        model = wrap(model) if strategy is mirrored() else model
        history = model.fit(ids, labels, batch_size=4, shuffle=False, verbose=0).history
        found.append([history["loss"], *model.get_weights()])
    for pair in zip(*found, strict=True):
        assert_close(*pair)


def test_jit_refuses_a_synchronised_norm():
    with mirrored().scope():
        norm = keras.layers.BatchNormalization(synchronized=True)
        model = tfops.jit(keras.Sequential([keras.Input((2,)), norm]))
        model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="`synchronized=False`"):
        model.fit(normal(2, 2), normal(2, 2), verbose=0)


def test_a_jit_function_in_each_replica():
    with mirrored().scope():
        conv = SequenceConv(1, 2)
        conv.build((None, None, 2))
    function = tfops.jit(lambda x: SequencePool("sum")(conv(x)))
    batches = [rows([3, 1], 2), rows([0, 70], 2)]
    x = mirrored().experimental_distribute_values_from_function(
        lambda context: batches[context.replica_id_in_sync_group]
    )
    found = tf.function(lambda x: mirrored().run(function, (x,)), autograph=False)(x)
    for y, batch in zip(found.values, batches, strict=True):
        assert_close(y, SequencePool("sum")(conv(batch)))
