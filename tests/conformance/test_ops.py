"""What every raw op must do, over the table in `ops.py`."""

import concurrent.futures
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

import tfops
from tests.axes import COMPILED, PLAIN, XLA, added, only
from tests.conformance.ops import (
    BACKWARDS,
    BAD_ARGUMENTS,
    BAD_TREES,
    BAD_VALUES,
    COUNTING,
    SAMPLES,
    Call,
)
from tests.helpers import assert_close, differences, flat, normal, set_xla
from tfops.raw._conv.gathered import MULTIPLY_FIRST

each_backward = added(call=BACKWARDS, xla=XLA)
# For what the core does alike for every op.
CORE = only(SAMPLES, lambda call: call.label in ("first", "centred", "max", "paper"))
# For vectorising, which is slow to trace. Other tests differentiate the same passes of every op.
FEW = only(SAMPLES, lambda call: call.label in ("first", "centred", "max"))


def step(call):
    """A function of the leaves: the output, then the gradients of a loss that is not linear."""

    def run(*leaves):
        sources = [leaves[i] for i in call.sources()]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            output = call.flat(*leaves)
            loss = tf.reduce_sum(tf.sin(output))
        return [output, *tape.gradient(loss, sources)]

    return run


def replaced(leaves, i, value):
    return [*leaves[:i], value, *leaves[i + 1 :]]


def reference_jacobians(call, leaves):
    return [
        differences(lambda x, i=i: call.flat_reference(*replaced(leaves, i, x)), leaves[i].numpy())
        for i in call.sources()
    ]


def reference_step(call, leaves):
    leaves = [tf.cast(x, "float64") if x.dtype.is_floating else x for x in leaves]
    output = call.flat_reference(*leaves)
    jacobians = reference_jacobians(call, leaves)
    return [output, *(np.tensordot(np.cos(output), j, output.ndim) for j in jacobians)]


def assert_all_close(found, expected, tolerance=1e-7):
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, tolerance)


def test_the_shorter_list_keeps_a_convolution_that_multiplies_first():
    kept = [c.arguments for c in BACKWARDS if isinstance(c, Call) and c.op == "sequence_conv"]
    kept = [x for x in kept if "padding_data" not in x]
    assert any(MULTIPLY_FIRST * x["filter"].shape[1] <= x["x"].values.shape[1] for x in kept)


def test_every_op_has_samples_and_bad_calls():
    for table in (SAMPLES + COUNTING, BAD_ARGUMENTS):
        assert {call.op for call in table} == set(tfops.raw.__all__)


def innermost_rows(result):
    """The rows that a reference gives, which for nested rows are the inner ones."""
    return result.values if getattr(result, "ragged_rank", 0) > 1 else result


@added(call=COUNTING + SAMPLES, ints=["int32", "int64"], xla=XLA)
def test_output(call, ints):
    leaves = call.leaves(ints=ints)
    result = call(*leaves)
    assert_close(innermost_rows(result), call.reference(*leaves), 1e-12)
    if isinstance(result, tf.RaggedTensor):
        assert result.row_splits.dtype == ints


def check_first_order(call):
    leaves = call.leaves()
    assert_all_close(step(call)(*leaves), reference_step(call, leaves))


@added(call=SAMPLES, xla=[PLAIN])
def test_first_order(call):
    check_first_order(call)


@added(call=BACKWARDS, xla=[COMPILED])
def test_first_order_compiled(call):
    check_first_order(call)


@added(call=BACKWARDS)
@added(xla=XLA)
def test_a_nan_shows_in_every_output_that_reads_it(call):
    """XLA's maximum, for one, skips NaN."""
    leaves = call.leaves()
    x = leaves[0].numpy()
    jacobian = differences(lambda x: call.flat_reference(x, *leaves[1:]), x).reshape(-1, x.size)
    reads = np.abs(jacobian) > 1e-4
    entry = reads.sum(0).argmax()
    x.flat[entry] = np.nan
    found = np.ravel(call.flat(tf.constant(x), *leaves[1:]))
    assert reads[:, entry].any()
    assert np.isnan(found[reads[:, entry]]).all()


@each_backward
@pytest.mark.slow
def test_second_order(call):
    leaves, sources = call.leaves(), call.sources()
    directions = {i: normal(*leaves[i].shape, seed=i + 1, dtype="float64") for i in sources}
    with tf.GradientTape() as tape:
        tape.watch([leaves[i] for i in sources])
        gradients = step(call)(*leaves)[1:]
        along = sum(
            tf.reduce_sum(g * directions[i]) for g, i in zip(gradients, sources, strict=True)
        )
    found = tape.gradient(along, [leaves[i] for i in sources])

    held = call
    if "tolerance" in call.options:  # second derivatives hold the converged `u` and `v` constant
        options = {**call.options, "tolerance": None, "power_iters": 0}
        held = dataclasses.replace(call, options=options)

    def moved(by):
        return step(held)(
            *(x + by * directions[i] if i in sources else x for i, x in enumerate(leaves))
        )

    expected = [(a - b) / 2e-6 for a, b in zip(moved(1e-6)[1:], moved(-1e-6)[1:], strict=True)]
    assert_all_close(map(tf.convert_to_tensor, found), expected, 1e-6)


NOT_VECTORISED = ("tree_lstm",)  # TensorFlow can't vectorise the stacks that its loop uses


@added(call=FEW, xla=XLA)
@pytest.mark.slow
def test_jacobian(call):
    leaves = call.leaves()
    sources = [leaves[i] for i in call.sources()]
    vectorised = call.op not in NOT_VECTORISED
    with tf.GradientTape(persistent=not vectorised) as tape:
        tape.watch(sources)
        output = call.flat(*leaves)
    found = tape.jacobian(output, sources, experimental_use_pfor=vectorised)
    assert_all_close(found, reference_jacobians(call, leaves))


@added(call=FEW, xla=XLA)
@pytest.mark.slow
def test_tape_outside_vectorized_map(call):
    leaves = call.leaves()
    batch = tf.stack([leaves[0], leaves[0] * 0.5])
    if call.op in NOT_VECTORISED:
        with pytest.raises(ValueError, match="No pfor vectorization"):
            tf.vectorized_map(lambda x: call.flat(x, *leaves[1:]), batch)
        return
    with tf.GradientTape() as tape:
        tape.watch(batch)
        loss = tf.reduce_sum(tf.sin(tf.vectorized_map(lambda x: call.flat(x, *leaves[1:]), batch)))
    expected = [step(call)(x, *leaves[1:])[1] for x in batch]
    assert_close(tf.convert_to_tensor(tape.gradient(loss, batch)), np.stack(expected), 1e-10)


@added(call=CORE, xla=only([False, True], lambda xla: not xla))  # it compiles nothing anyway
@pytest.mark.slow
@pytest.mark.long
def test_forward_mode(call):
    leaves = call.leaves()
    tangent = normal(*leaves[0].shape, seed=1, dtype="float64")
    with tf.GradientTape() as tape:  # tapes change the graphs that eager calls share
        tape.watch(leaves[0])
        gradient = step(call)(*leaves)[1]
    tape.gradient(gradient, leaves[0])
    with tf.autodiff.ForwardAccumulator(leaves[0], tf.constant(tangent)) as accumulator:
        output = call.flat(*leaves)
    expected = np.tensordot(reference_jacobians(call, leaves)[0], tangent, tangent.ndim)
    assert_close(accumulator.jvp(output), expected, 1e-7)


@added(call=BACKWARDS, shapes=["unknown", "known"], xla=XLA)
@pytest.mark.slow
def test_a_graph_agrees(call, shapes):
    leaves = call.leaves(ints="int32")
    signature = call.specs(leaves) if shapes == "unknown" else None
    function = tf.function(step(call), signature, autograph=False)
    assert_all_close(function(*leaves), step(call)(*call.leaves()), 1e-12)


@added(call=only(SAMPLES, lambda call: call.label in ("centred", "max")), xla=[PLAIN])
@pytest.mark.slow
def test_a_callers_xla_agrees(call):
    leaves = call.leaves()
    function = tf.function(step(call), autograph=False, jit_compile=True)
    assert_all_close(function(*leaves), step(call)(*leaves), 1e-12)


@added(call=CORE, way=["eager", "graph"])
@pytest.mark.slow
def test_without_xla_agrees(call, way):
    leaves, function = call.leaves(), step(call)
    with set_xla(False):
        expected = function(*leaves)
    if way == "graph":
        function = tf.function(function, call.specs(leaves), autograph=False)
    with set_xla(True), tfops.without_xla():
        assert_all_close(function(*leaves), expected, 1e-12)


@added(call=BACKWARDS, dtype=["float16", "bfloat16", "float32"], xla=XLA)
@pytest.mark.slow
def test_dtypes(call, dtype):
    tolerance = {"float32": 1e-5, "float16": 2e-2, "bfloat16": 1.5e-1}[dtype]
    leaves = call.leaves(dtype)
    found = step(call)(*leaves)
    assert {x.dtype.name for x in found} == {dtype}
    assert_all_close(found, reference_step(call, leaves), tolerance)


def keras_variable(x):
    return keras.Variable(x, dtype=x.dtype)


@added(call=BACKWARDS, xla=XLA)
@added(convert=[np.array, tf.Variable, keras_variable])
@pytest.mark.slow
def test_arrays_and_variables(call, convert):
    leaves = call.leaves()
    given = [convert(x.numpy()) if x.dtype.is_floating else x.numpy() for x in leaves]
    with tf.GradientTape() as tape:
        output = call.flat(*given)
        loss = tf.reduce_sum(tf.sin(output))
    expected = step(call)(*leaves)
    assert_close(output, expected[0], 0)
    if convert is not np.array:
        assert_all_close(tape.gradient(loss, [given[i] for i in call.sources()]), expected[1:], 0)


@each_backward
@pytest.mark.slow
def test_indexed_slices_from_upstream(call):
    leaves = call.leaves()

    def gradient(x, select):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(select(call.flat(x, *leaves[1:]))))
        return tf.convert_to_tensor(tape.gradient(loss, x))

    found = gradient(leaves[0], lambda y: tf.gather(y, [1, 0, 1]))
    assert_close(found, gradient(leaves[0], lambda y: tf.stack([y[1], y[0], y[1]])), 1e-12)


@added(call=CORE, xla=XLA)
@pytest.mark.slow
def test_repeats_exactly_from_several_threads(call):
    leaves = call.leaves("float32")
    expected = step(call)(*leaves)
    function = tf.function(step(call), autograph=False).get_concrete_function(*leaves)
    first = function(*leaves)
    runs = [(function, first)] * 4 + [(step(call), expected)] * 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found, (_, wanted) in zip(
            pool.map(lambda run: run[0](*leaves), runs), runs, strict=True
        ):
            assert_all_close(found, wanted, 0)


@added(call=CORE, xla=XLA)
@pytest.mark.slow
def test_with_op_determinism(call):
    leaves = call.leaves("float32")
    expected = step(call)(*leaves)
    tf.config.experimental.enable_op_determinism()
    try:
        first, second = step(call)(*leaves), step(call)(*leaves)
    finally:
        disable_op_determinism()
    assert_all_close(first, second, 0)
    assert_all_close(first, expected, 1e-6)


@added(call=CORE, xla=XLA)
@pytest.mark.slow
def test_inside_dataset_map(call):
    leaves = call.leaves()
    dataset = tf.data.Dataset.from_tensors(tuple(leaves)).map(lambda *x: call(*x))
    assert_close(innermost_rows(dataset.get_single_element()), call.reference(*leaves), 1e-12)


@pytest.mark.parametrize("call", BAD_ARGUMENTS, ids=str)
def test_bad_arguments(call):
    for function in (call, tf.function(call.__call__, autograph=False)):
        with pytest.raises(call.error, match=call.message):
            function(*call.raw_leaves())


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """A call's graph, as traced and as reloaded. Calls that differ only in values share them."""
    made = {}

    def of(call, xla):
        specs = call.specs(call.raw_leaves())
        key = repr((call.op, list(call.arguments), call.options, specs, xla))
        if key not in made:
            module, path = tf.Module(), tmp_path_factory.mktemp("graph")
            module.run = tf.function(lambda *x: call.flat(*x), specs, autograph=False)
            tf.saved_model.save(module, path)
            made[key] = (module, tf.saved_model.load(path))
        return [module.run for module in made[key]]

    return of


@added(call=BAD_VALUES, xla=XLA)
@pytest.mark.slow
def test_bad_values(call, xla, graphs):
    leaves = call.raw_leaves()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=call.message):
        call(*leaves)
    for function in graphs(call, xla):
        with pytest.raises(tf.errors.InvalidArgumentError, match=call.message):
            function(*leaves)


COMPILED_CALLS = {}  # an op's bad calls differ only in their arrays


@added(call=only(BAD_TREES, lambda call: call.op not in ("tree_conv", "tree_lstm")))  # the slowest
@pytest.mark.slow
def test_bad_trees_give_nan_under_a_callers_xla(call):
    function = tf.function(call.__call__, jit_compile=True, autograph=False)
    result = COMPILED_CALLS.setdefault(call.op, function)(*call.raw_leaves())
    assert np.isfinite(flat(result[:2])).all()
    assert np.isnan(result[2][0]).all()
