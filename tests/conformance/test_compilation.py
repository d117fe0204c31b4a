"""XLA compiles a bounded number of shapes, and training keeps no windows alive."""

import collections
import re
from pathlib import Path

import pytest
import tensorflow as tf

from tests.forked import run_forked
from tests.helpers import normal, set_xla
from tfops import raw
from tfops._core.kernel import KERNELS

SIZES = 7  # the powers of two from 512 to 32,768


def compilations(job, directory):
    """How many times each kernel is compiled in a job of `count_compilations.py`."""
    run_forked(Path(__file__).with_name("count_compilations.py"), directory, job)
    dumps = [path.name for path in directory.glob("*before_optimizations.txt")]
    return collections.Counter(re.search(r"(tfops_[a-z_]+?)_\d", name)[1] for name in dumps)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.full
def test_compilations_are_few_whatever_the_lengths(tmp_path):
    main, others = (compilations(job, tmp_path / job) for job in ("train", "others"))
    assert max(main.values()) <= SIZES, main
    assert {*main, *others} == set(KERNELS)
    # A kernel may serve two layers or passes, and a stride gives it two sizes that round apart.
    assert max(others.values()) <= 4 * SIZES, others


@pytest.mark.slow
@pytest.mark.full  # an export rounds its sizes as training does
def test_a_compiled_export_compiles_few_times_too(tmp_path):
    counts = compilations("serve", tmp_path)
    assert counts.keys() == {"tfops_conv", "tfops_tree_products"}
    assert max(counts.values()) <= SIZES, counts


@pytest.mark.parametrize("features", [8, 64])
@pytest.mark.parametrize("compiled", [True, False])
def test_the_backward_pass_takes_no_windows_from_the_forward_pass(features, compiled):
    filter = tf.Variable(normal(5 * features, features))

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape, tf.name_scope("forward"):
            y = raw.sequence_conv(x, filter, context_length=5).values
        with tf.name_scope("backward"):
            return tape.gradient(y, filter)

    with set_xla(compiled):
        spec = tf.RaggedTensorSpec([None, None, features], ragged_rank=1)
        operations = step.get_concrete_function(spec).graph.get_operations()
    kept = {
        tuple(x.shape)
        for op in operations
        if op.name.startswith("backward/") and op.type != "Shape"
        for x in op.inputs
        if x.name.startswith("forward/") and not x.dtype.is_integer
    }
    assert kept == {(None, features), (5, features, features)}  # the input and the filter
