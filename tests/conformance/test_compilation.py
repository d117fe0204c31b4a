"""XLA compiles a bounded number of shapes, and training keeps no windows alive."""

import collections
import re
from pathlib import Path

import pytest
import tensorflow as tf

from tests.helpers import normal, rows, run_python
from tfops import raw
from tfops._core.kernel import KERNELS

ALL = {name.removeprefix("tfops_") for name in KERNELS}
FORWARD = {name for name in ALL if not name.endswith("_gradient")}


@pytest.mark.parametrize(
    ("mode", "expected"), [("train", ALL), ("serve", FORWARD - {"tiled_conv"})]
)
@pytest.mark.slow
def test_at_most_8_shapes_for_each_doubling(mode, expected, tmp_path):
    run_python(Path(__file__).with_name("count_compilations.py"), tmp_path, mode)
    counts = collections.defaultdict(collections.Counter)
    for path in tmp_path.glob("*tfops_*before_optimizations.txt"):
        name, trace = re.search(r"tfops_([a-z_]+?)_(\d+)", path.name).groups()
        counts[name][trace] += 1
    assert counts.keys() >= expected
    for name in expected:
        traces = counts[name]
        # The shuffle is its own gradient, with another group. An export has no tiles, and building
        # the model before it normalises too.
        twice = (name, mode) in (("shuffle", "train"), ("conv", "serve"), ("normalise", "serve"))
        assert len(traces) == (2 if twice else 1), (name, traces)
        assert max(traces.values()) <= 8, (name, traces)


@pytest.mark.parametrize("features", [8, 64])
def test_the_forward_kernel_returns_nothing_but_its_output(features):
    filter = tf.Variable(normal(5 * features, features))

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            y = raw.sequence_conv(x, filter, context_length=5).values
        return tape.gradient(y, filter)

    graph = step.get_concrete_function(rows([3], features)).graph
    forward, backward = (op for op in graph.get_operations() if op.type == "PartitionedCall")
    assert [tuple(output.shape) for output in forward.outputs] == [(None, features)]
    assert all(x.shape[-1] == features for x in backward.inputs if x.dtype.is_floating)
