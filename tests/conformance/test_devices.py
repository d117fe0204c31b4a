"""What can be shown about GPUs without one, and the values on a GPU where there is one."""

import keras
import pytest
import tensorflow as tf
from keras import layers as K
from tensorflow.python.framework import kernels

from tests.axes import added, only
from tests.conformance import layers, ops
from tests.conformance.placement import waits
from tests.conformance.test_ops import CORE, assert_all_close, reference_step, step
from tests.helpers import ROOT, assert_close, flat, run_python
from tfops import layers as L
from tfops._core.indexing import on_host

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# Where XLA has something to fuse, for a GPU.
WITH_KERNELS = {"spectral_norm", "sequence_window_pool"}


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


@needs_registry
@pytest.mark.usefixtures("gpu")
def test_the_search_for_waits_can_fail():
    def found(function, x):
        return len(waits(tf.function(function, autograph=False).get_concrete_function(x).graph))

    # An int32 sum is on the host, and a cumulative one on the device.
    assert found(lambda x: tf.cumsum(x + x) + x, tf.range(2)) == 1
    assert found(on_host(tf.shape), tf.TensorSpec([None])) == 1
    assert found(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), tf.ones([])) == 1
    assert found(lambda x: tf.scatter_nd([[0]], x, [2]), tf.ones([1])) == 1


@needs_registry
@added(call=CORE, dtype=["float16", "float32"])
@pytest.mark.slow
@pytest.mark.usefixtures("gpu")
@pytest.mark.long
def test_ops_stay_on_the_gpu(call, dtype):
    specs = call.specs(call.leaves(dtype))
    function = tf.function(step(call), specs, autograph=False).get_concrete_function()
    found, compiled = uncompiled_float_ops(function)
    assert found
    assert [pair for pair in found if not has_gpu_kernel(*pair)] == []
    assert bool(compiled) == (call.op in WITH_KERNELS)
    # The first's loop ends on a result. The second's goes up the levels of the trees.
    if call.op not in ("operator_norm", "tree_lstm"):
        assert waits(function.graph) == []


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


def chain(*makers, **embedding):
    def model():
        x = ids = keras.Input((None,), dtype="int32", ragged=not embedding)
        for layer in [K.Embedding(5, 4, **embedding), *(make() for make in makers)]:
            x = layer(x)
        return keras.Model(ids, x)

    return model


def conv(**options):
    return lambda: L.SequenceConv(4, 3, **options)


def per_step(make):
    return lambda: L.PerStep(make())


def trees(links):
    x = ids = keras.Input((None,), dtype="int32", ragged=links.ragged)
    x = K.Embedding(5, 4)(x)
    for layer in (L.TreeCoding(), L.TreeConv(4, max_depth=3), L.TreeParent(), L.TreePool()):
        x = layer([x, links])
    return keras.Model([ids, links], x)


MODELS = {
    "text": chain(conv(padding_trainable=True), conv(groups=4, strides=2), L.SequencePool),
    "pools": chain(L.SequenceSoftmax, L.SequenceWindowPool, lambda: L.SequenceTopK(2)),
    "on_padded": chain(lambda: L.OnPadded(K.Identity()), L.ToPadded),
    "masked": chain(conv(strides=2), per_step(K.LayerNormalization), L.ToRagged, mask_zero=True),
    "up": chain(
        lambda: L.SequenceGroupNorm(2),
        lambda: L.SequenceConvTranspose(4, 3, 2),
        L.SequenceUpSampling,
        conv(padding=2),
        lambda: L.SequenceConvTranspose(4, 3, 2, padding=1),
    ),
    "reshape": chain(lambda: L.RaggedReshape((2, 2))),
    "trees": lambda: trees(keras.Input((None,), dtype="int32", ragged=True)),
    "edges": lambda: trees(keras.Input((None, 2), dtype="int32")),
}


@needs_registry
@added(name=only(MODELS, lambda name: name != "edges"), training=[True, False])
@pytest.mark.usefixtures("gpu")
@pytest.mark.slow
@pytest.mark.long
def test_no_layer_makes_the_host_wait(name, training):
    model = MODELS[name]()

    def run(*inputs):
        with tf.GradientTape() as tape:
            y = flat(model(inputs if len(inputs) > 1 else inputs[0], training=training))
        return y, tape.gradient(y, model.trainable_variables) if training else ()

    specs = [
        tf.RaggedTensorSpec(x.shape, x.dtype) if x.ragged else tf.TensorSpec(x.shape, x.dtype)
        for x in model.inputs
    ]
    graph = tf.function(run, specs, autograph=False).get_concrete_function().graph
    assert [x for x in waits(graph) if "embedding" not in x or "lookup" in x] == []


@pytest.mark.parametrize("sample", [s for s in layers.SAMPLES if "gru" not in s.name], ids=str)
def test_keras_never_compiles_a_whole_ragged_step(sample, request):
    model = sample.model()
    request.getfixturevalue("gpu")
    model.compile("sgd", "mse")
    assert model.jit_compile == (sample.links is None and isinstance(sample.x, tf.Tensor))


@pytest.mark.parametrize("call", ops.SAMPLES, ids=str)
@pytest.mark.usefixtures("gpu", "op_by_op")
@pytest.mark.slow
def test_the_forms_for_a_gpu_give_the_same_values(call):
    leaves = call.leaves()
    assert_all_close(step(call)(*leaves), reference_step(call, leaves))


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="no GPU")
@pytest.mark.parametrize("call", ops.SAMPLES + ops.COUNTING, ids=str)
def test_values_on_a_gpu(call):
    with tf.device("GPU:0"):
        leaves = call.leaves("float32")
        if any(call is x for x in ops.COUNTING):
            return assert_close(call(*leaves), call.reference(*leaves))
        found = step(call)(*leaves)
    assert "GPU" in found[0].device
    assert_all_close(found, reference_step(call, leaves), 1e-5)


@pytest.mark.slow
@pytest.mark.full
def test_the_command_for_a_gpu_says_when_it_finds_none():
    with pytest.raises(AssertionError, match="finds no GPU, so nothing was checked or timed"):
        run_python(ROOT / "benchmarks/gpu.py", CUDA_VISIBLE_DEVICES="")
