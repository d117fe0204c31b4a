"""The manual's advice on a server's batching, against a stand-in that pads as the server does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import assert_close, normal, padded
from tfops import export_saved_model
from tfops.layers import SequenceConv, SequencePool, ToPadded, TreeConv, TreePool

pytestmark = [
    pytest.mark.long,
    pytest.mark.usefixtures("op_by_op"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Layer .*does not support masking"),
]


def batched(signature, requests):
    """Each request's output, with `pad_variable_length_inputs`."""

    def pad(x, shape):
        if x.shape[1:] == shape:
            return x
        assert x.size, "the server has no value to pad an empty tensor with"
        after = [(0, n - m) for n, m in zip(shape, x.shape[1:], strict=True)]
        return np.pad(x, [(0, 0), *after], constant_values=x.flat[0])

    sizes = [{len(x) for x in request.values()} for request in requests]
    assert all(len(x) == 1 for x in sizes), "the server wants one first size in a request"
    joined = {}
    for name in requests[0]:
        parts = [np.asarray(request[name]) for request in requests]
        shape = tuple(np.max([x.shape[1:] for x in parts], 0))
        joined[name] = tf.constant(np.concatenate([pad(x, shape) for x in parts]))
    return tf.split(signature(**joined)["output_0"], [x.pop() for x in sizes])


def served(model, path, name):
    export_saved_model(model, path)
    loaded = tf.saved_model.load(path)
    return lambda **request: loaded.signatures[name](**request)


@pytest.mark.full
def test_ids_with_a_mask_need_to_padded(tmp_path):
    ids = keras.Input((None,), dtype="int32", name="x")
    x = keras.layers.Embedding(9, 4, mask_zero=True)(ids)
    model = keras.Model(ids, SequencePool("mean")(SequenceConv(2, 3)(x)))
    rows = [[[4, 1]], [[3], [2, 7, 5, 6]], [[]]]
    rows = [tf.ragged.constant(x, "int32", ragged_rank=1) for x in rows]
    dense = [x.to_tensor(shape=[None, max(x.shape[0] * 2, 1)]) for x in rows]
    alone = list(map(model, dense))
    wrong = batched(served(model, tmp_path / "a", "serving_default"), [{"x": x} for x in dense])
    assert np.abs(wrong[0] - alone[0]).max() > 1e-4

    ragged = keras.Input((None,), dtype="int32", ragged=True, name="x")
    serve = served(
        keras.Model(ragged, model(ToPadded()(ragged) + 0)), tmp_path / "b", "serving_padded"
    )
    requests = [{**padded("x", x), "x": y} for x, y in zip(rows, dense, strict=True)]
    for pair in zip(batched(serve, requests), alone, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.full
def test_an_edge_set_must_be_ragged(ragged, tmp_path):
    x = keras.Input((None, 2), ragged=True, name="x")
    links = keras.Input((None, 2), dtype="int32", ragged=ragged, name="edges")
    model = keras.Model([x, links], TreePool()([TreeConv(3)([x, links]), links]))
    serve = served(model, tmp_path, "serving_padded")
    edges = [tf.constant([[[1, 2]]]), tf.constant([[[1, 2], [1, 3], [3, 4]]])]
    trees = [[tf.RaggedTensor.from_tensor(normal(1, len(y[0]) + 1, 2)), y] for y in edges]
    trees = [[x, tf.RaggedTensor.from_tensor(y) if ragged else y] for x, y in trees]
    requests = [{**padded("x", x), **padded("edges", y)} for x, y in trees]
    if not ragged:
        with pytest.raises(tf.errors.InvalidArgumentError, match="`edge_set` must"):
            batched(serve, requests)
        return
    for found, tree in zip(batched(serve, requests), trees, strict=True):
        assert_close(found, model(tree))


@pytest.mark.parametrize(
    "policy",
    ["mixed_float16", pytest.param("mixed_bfloat16", marks=pytest.mark.full)],
    indirect=True,
)
def test_an_export_warns_of_outputs_that_rest_cannot_write(policy, tmp_path):
    x = keras.Input((None, 2), ragged=True)
    y = SequenceConv(2, 2)(x)
    with pytest.warns(UserWarning, match=r"\['output_0_values'\] are in half precision"):
        export_saved_model(keras.Model(x, y), tmp_path)
    export_saved_model(keras.Model(x, keras.layers.Identity(dtype="float32")(y)), tmp_path)
