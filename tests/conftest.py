import gc
import os
import types
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import pytest
import tensorflow as tf

from tests.helpers import set_xla

# Two logical devices for the distribution tests. This must precede TensorFlow's first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.experimental.enable_tensor_float_32_execution(False)
tf.debugging.disable_traceback_filtering()  # which wraps every op that is traced


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every combination of the test axes")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    named = "long" in config.getoption("markexpr") or config.args_source.name == "ARGS"
    left_out = {"full"} if named else {"full", "long"}
    wanted = {x: left_out.isdisjoint(mark.name for mark in x.iter_markers()) for x in items}
    config.hook.pytest_deselected(items=[x for x in items if not wanted[x]])
    items[:] = filter(wanted.get, items)


def pytest_collection_finish():
    """Tracing makes millions of objects, so the collector would keep searching all the modules."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_logfinish():
    """Nor should it search the graphs that earlier tests left in caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    """Seed all but TensorFlow, which would drop its cached kernels."""
    with mock.patch("tensorflow.random.set_seed"):
        keras.utils.set_random_seed(0)


@pytest.fixture
def op_by_op(request, monkeypatch):
    """Run eager calls of tfops without tracing them, which is most of the time of a small test.

    It is for tests of values. The conformance tests show that the traced graphs agree, and
    `--full` traces everything.
    """
    compiled = "xla" in request.fixturenames and request.getfixturevalue("xla")
    if not (compiled or request.config.getoption("--full")):
        monkeypatch.setattr(tf.config, "functions_run_eagerly", lambda: True)


@pytest.fixture
def policy(request):
    """Set Keras's global dtype policy to the parameter, for one test."""
    keras.config.set_dtype_policy(request.param)
    yield keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def xla(request):
    """Run the test with every kernel compiled or with none, as the parameter says."""
    with set_xla(request.param):
        yield request.param


@pytest.fixture
def gpu(monkeypatch):
    """Make tfops and Keras trace as they would with a GPU. Everything still runs on the CPU."""
    devices = [types.SimpleNamespace(device_type="GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: devices)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda *_: devices)
    monkeypatch.setattr(tf.test, "is_built_with_gpu_support", lambda: True)
