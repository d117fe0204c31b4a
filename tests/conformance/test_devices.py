"""What can be shown about GPUs without one, and the values on a GPU where there is one."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from tests.axes import added, only
from tests.conformance import layers, ops
from tests.conformance.placement import copies
from tests.conformance.test_ops import assert_all_close, reference_step, step
from tests.helpers import flat

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
WITHOUT_KERNELS = {"reshape", "operator_norm", "sequence_top_k", "sequence_expand", "tree_parent"}
# These only move values, or leave all the arithmetic to one op of TensorFlow's.
WITHOUT_KERNELS |= {"shuffle_channel-first", "sequence_conv-depthwise", "sequence_conv-narrow"}
WITHOUT_KERNELS |= {"ragged_tree_conv-narrowing"}
WITHOUT_KERNELS |= {f"sequence_pool-{x}" for x in ("sum", "average", "sqrt", "first", "last")}


def uncompiled_float_ops(function):
    """The (type, dtype) of each float op outside the XLA kernels, and the number of kernels."""
    definition = function.graph.as_graph_def()
    library = {f.signature.name: f for f in definition.library.function}
    found, compiled, pending = set(), 0, list(definition.node)
    while pending:
        node = pending.pop()
        callees = [library[value.func.name] for value in node.attr.values() if value.func.name]
        if node.op in CALLS and callees[0].attr["_XlaMustCompile"].b:
            compiled += 1
        elif callees:
            pending += [inner for callee in callees for inner in callee.node_def]
        else:
            dtypes = {tf.as_dtype(value.type) for value in node.attr.values() if value.type}
            found |= {(node.op, dtype) for dtype in dtypes if dtype.is_floating}
    return found, compiled


def has_gpu_kernel(op, dtype):
    def allows(kernel):
        lists = [c.allowed_values.list.type for c in kernel.constraint]
        return not lists or any(dtype.as_datatype_enum in allowed for allowed in lists)

    registered = kernels.get_registered_kernels_for_op(op).kernel
    return any(k.device_type in ("GPU", "DEFAULT") and allows(k) for k in registered)


needs_registry = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow lists no GPU kernels"
)


@needs_registry
def test_the_check_can_fail():
    function = tf.function(lambda x: tf.ragged.range(x).values).get_concrete_function(tf.ones(2))
    assert ("RaggedRange", tf.float32) in uncompiled_float_ops(function)[0]
    assert not has_gpu_kernel("RaggedRange", tf.float32)
    # An int32 sum is on the host, and a cumulative one on the device.
    function = tf.function(lambda x: tf.cumsum(x + x) + x).get_concrete_function(tf.range(2))
    assert len(copies(function.graph)) == 2


@needs_registry
@added(call=ops.BACKWARDS, dtype=["float16", "float32"])
@pytest.mark.slow
@pytest.mark.usefixtures("gpu")
def test_ops_stay_on_the_gpu(call, dtype):
    specs = call.specs(call.leaves(dtype))
    found, compiled = uncompiled_float_ops(
        tf.function(step(call), specs, autograph=False).get_concrete_function()
    )
    assert found
    assert [pair for pair in found if not has_gpu_kernel(*pair)] == []
    assert compiled or {call.op, str(call)} & WITHOUT_KERNELS


@needs_registry
@added(sample=only(layers.SAMPLES, lambda x: x.name in layers.BEYOND_RAW))
@pytest.mark.usefixtures("gpu")
@pytest.mark.slow
def test_layers_stay_on_the_gpu(sample):
    model = sample.model()

    @tf.function(autograph=False)
    def train(inputs):
        with tf.GradientTape() as tape:
            output = flat(model(inputs, training=True))
        return output, tape.gradient(output, model.trainable_variables)

    found, _ = uncompiled_float_ops(train.get_concrete_function(sample.inputs()))
    assert [pair for pair in found if not has_gpu_kernel(*pair)] == []


@pytest.mark.parametrize("sample", [s for s in layers.SAMPLES if "gru" not in s.name], ids=str)
def test_keras_never_compiles_a_whole_ragged_step(sample, request):
    model = sample.model()
    request.getfixturevalue("gpu")
    model.compile("sgd", "mse")
    assert model.jit_compile == (
        sample.name in ("shuffle", "spectral", "spectral_operator", "spectral_bound")
    )


@needs_registry
@pytest.mark.parametrize(
    ("name", "most"),
    [("ragged_tree_conv-paper", 5), ("sequence_conv-centred", 0), ("sequence_pool-max", 4)],
)
@pytest.mark.usefixtures("gpu")
@pytest.mark.slow
def test_index_work_stays_on_the_host(name, most):
    call = next(call for call in ops.SAMPLES if str(call) == name)
    function = tf.function(step(call), call.specs(call.leaves("float32", "int32")), autograph=False)
    moved = copies(function.get_concrete_function().graph)
    assert len(moved) <= most, moved


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="no GPU")
@pytest.mark.parametrize("call", ops.SAMPLES, ids=str)
def test_values_on_a_gpu(call):
    with tf.device("GPU:0"):
        leaves = call.leaves("float32")
        found = step(call)(*leaves)
    assert "GPU" in found[0].device
    assert_all_close(found, reference_step(call, leaves), 1e-5)
