"""What every layer must do, over the table in `layers.py`."""

import json
import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.axes import added, only
from tests.conformance.layers import BAD_LAYERS, BEYOND_RAW, SAMPLES
from tests.helpers import assert_close, flat

each_sample = added(sample=SAMPLES)
# The layer with the most state stands for the others on every further axis.
AXIS = sorted(SAMPLES, key=lambda sample: sample.name != "spectral_ragged")


def test_every_layer_has_a_sample():
    assert {type(sample.make()).__name__ for sample in SAMPLES} == set(tfops.layers.__all__)


@each_sample
def test_config(sample):
    layer = sample.make()
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    assert config["registered_name"] == f"tfops>{type(layer).__name__}"
    assert keras.saving.deserialize_keras_object(config).get_config() == layer.get_config()


@added(sample=AXIS, way=["keras", "weights", "pickle", "clone"])
@pytest.mark.slow
def test_round_trip(sample, way, tmp_path):
    model = sample.model()
    if way == "keras":
        model.save(tmp_path / "model.keras")
        copy = keras.saving.load_model(tmp_path / "model.keras")
    elif way == "weights":
        model.save_weights(tmp_path / "model.weights.h5")
        copy = sample.model()
        copy.set_weights([weight + 1 for weight in model.get_weights()])
        copy.load_weights(tmp_path / "model.weights.h5")
    elif way == "pickle":
        copy = pickle.loads(pickle.dumps(model))
    else:
        copy = keras.models.clone_model(model)
        copy.set_weights(model.get_weights())
    for pair in zip(copy.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)
    assert_close(copy(sample.inputs()), model(sample.inputs()), 0)


@added(sample=AXIS, policy=["mixed_float16", "mixed_bfloat16", "float16", "float64"])
@pytest.mark.slow
def test_symbolic_output_and_values_under_each_policy(sample, policy):
    model = sample.model()
    output = model(sample.inputs())
    assert output.dtype.name == model.output.dtype == (sample.dtype or policy.compute_dtype)
    if sample.name == "to_padded":  # where the values decide the number of steps
        assert (tuple(output.shape), model.output.shape) == ((3, 4, 4), (None, None, 4))
    else:
        assert tuple(output.shape)[1:] == model.output.shape[1:]
    for weight in model.trainable_weights:
        is_a_half_gain = weight.name.endswith("gain") and policy.variable_dtype == "float16"
        assert weight.dtype == ("float32" if is_a_half_gain else policy.variable_dtype)

    keras.config.set_dtype_policy("float32")
    exact = sample.model()
    exact.set_weights(model.get_weights())
    tolerance = {"float16": 1e-2, "bfloat16": 5e-2}.get(policy.compute_dtype, 1e-5)
    assert_close(output, exact(sample.inputs()), tolerance)


class Subclassed(keras.Model):
    """A trainable scale, the layer, and a sum to one number a row. It is built inside `fit`."""

    def __init__(self, sample):
        super().__init__()
        self.layer, self.join = sample.make(), sample.join
        self.scale = self.add_weight(shape=(), initializer="ones")

    def build(self, input_shape):
        pass

    def call(self, inputs):
        x, *links = keras.tree.flatten(inputs)
        x = tf.ragged.map_flat_values(tf.multiply, x, tf.cast(self.scale, x.dtype))
        y = self.layer([x, *links] if links else self.join(x))
        y = y.to_tensor() if isinstance(y, tf.RaggedTensor) else y
        return tf.reduce_sum(tf.reshape(y + y * y / 8, [tf.shape(y)[0], -1]), 1, keepdims=True)


@added(
    sample=only([s for s in AXIS if not s.dtype], lambda s: s is AXIS[0] or s.name in BEYOND_RAW),
    policy=["mixed_float16", "float32"],
)
@pytest.mark.slow
def test_fit_step(sample, policy):
    model = Subclassed(sample)
    model.compile(keras.optimizers.SGD(1e-3), "mae", auto_scale_loss=False)
    labels = np.full((3, 1), 50.0)
    model.fit(sample.inputs(), labels, verbose=0)
    before = [weight.numpy() for weight in model.trainable_weights]
    assert np.isfinite(model.fit(sample.inputs(), labels, verbose=0).history["loss"]).all()
    for weight, old in zip(model.trainable_weights, before, strict=True):
        assert np.isfinite(weight.numpy()).all()
        assert not np.array_equal(weight.numpy(), old), weight.path


@each_sample
@pytest.mark.usefixtures("op_by_op")
def test_the_declared_form_and_an_empty_batch(sample):
    model = sample.model()
    output = model(keras.tree.map_structure(lambda x: x[:0], sample.inputs()))
    assert flat(output).shape[0] == 0
    assert output.dtype.name == model.output.dtype == (sample.dtype or "float32")
    assert model.output.ragged == isinstance(output, tf.RaggedTensor)
    shapes = keras.tree.map_structure(lambda x: x.shape, model.layers[-1].input)
    assert tuple(model.layers[-1].compute_output_shape(shapes)) == model.output.shape


@pytest.mark.parametrize("case", BAD_LAYERS, ids=lambda case: case[1])
@pytest.mark.usefixtures("op_by_op")
def test_bad_use(case):
    call, message, error = (*case, ValueError)[:3]
    with pytest.raises(error, match=message):
        call()


@each_sample
@pytest.mark.usefixtures("op_by_op")
def test_the_maths_is_one_call_into_raw(sample, monkeypatch):
    model, calls = sample.model(), {}
    for name in tfops.raw.__all__:
        calls[name] = mock.Mock(wraps=getattr(tfops.raw, name))
        monkeypatch.setattr(tfops.raw, name, calls[name])
    if sample.name == "spectral_operator":  # it was traced when it was built
        sample.model()
        assert [name for name, call in calls.items() if call.called] == ["operator_norm"]
        return
    model(sample.inputs())
    assert sum(call.call_count for call in calls.values()) == sample.raw_calls


@each_sample
def test_other_backends_are_refused(sample, monkeypatch):
    layer = sample.make()
    config = layer.get_config()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(Exception, match=r"KERAS_BACKEND=tensorflow.*'jax'"):
        type(layer).from_config(config)
