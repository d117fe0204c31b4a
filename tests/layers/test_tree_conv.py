import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import references
from tests.conformance.layers import EDGES, PARENTS
from tests.helpers import as_list, assert_close, normal, rows
from tfops.layers import SequencePool, TreeConv, TreeParent

pytestmark = pytest.mark.usefixtures("op_by_op")


def model_of(links, pool_type="average", mask_zero=True):
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(6, 4, mask_zero=mask_zero)(ids)
    for _ in range(2):
        x = TreeConv(4, bias_initializer="ones", activation="tanh")([x, links])
    return keras.Model([ids, links], SequencePool(pool_type)(x))


def test_every_form_of_a_tree_gives_the_reference():
    nodes, layer = rows([3, 0, 4], 2), TreeConv(3, 2, max_depth=3, bias_initializer="ones")
    found = layer([nodes, PARENTS])
    kernel = layer.kernel.numpy()
    expected = references.ragged_tree_conv(as_list(nodes), as_list(PARENTS), kernel, max_depth=3)
    assert_close(found, [row + 1 for row in expected])
    assert_close(layer([nodes, EDGES]), found)
    assert_close(layer([nodes, tf.RaggedTensor.from_tensor(EDGES, [2, 0, 3])]), found)
    mask = [tf.sequence_mask([3, 0, 4]), None]
    for links in (EDGES, PARENTS, PARENTS.to_tensor(99)):
        assert_close(layer([nodes.to_tensor(np.nan), links], mask=mask), found.to_tensor())


@pytest.mark.slow
def test_padding_on_either_side_pools_to_the_same_vector():
    model = model_of(keras.Input((None,), dtype="int32"))
    expected = model([tf.ragged.constant([[1, 2, 3]]), tf.ragged.constant([[-1, 0, 0]])])
    ids = np.array([[1, 2, 3, 0, 0], [0, 0, 1, 2, 3]])
    parents = np.array([[-1, 0, 0, -1, -1], [-1, -1, -1, 0, 0]])
    assert_close(model.predict([ids, parents], verbose=0), [expected[0]] * 2)


@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.slow
def test_the_mask_of_an_edge_set_reaches_the_pooling(mask_zero, tmp_path):
    model_of(keras.Input((None, 2), dtype="int32"), mask_zero=mask_zero).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    expected = model([np.array([[1, 2, 3]]), np.array([[[1, 2], [1, 3]]])])
    ids = np.array([[1, 2, 3, 5, 5], [0, 0, 1, 2, 3] if mask_zero else [1, 2, 3, 0, 0]])
    edges = np.array([[[1, 2], [0, 0], [1, 3]]] * 2)
    assert_close(model([ids, edges]), [expected[0]] * 2)


def test_initializers_see_three_times_the_features():
    layer = TreeConv(50, 4, kernel_initializer="lecun_normal")
    layer.build([(None, None, 100), (None, None)])
    assert layer.kernel.shape == (100, 3, 50, 4)
    assert np.var(layer.kernel.numpy()) * 300 == pytest.approx(1, abs=0.05)


def test_without_validation_a_bad_tree_stays_in_its_row():
    nodes, layer = rows([3, 0, 4], 2), TreeConv(3, validate=False)
    expected = layer([nodes, PARENTS])
    poisoned = nodes.with_values(np.vstack([np.full((3, 2), np.nan, "float32"), nodes[2]]))
    for first in ([4, 5, -9], [1, 2, 0], [-1]):
        parents = tf.ragged.constant([first, [], PARENTS[2].numpy().tolist()])
        assert_close(layer([poisoned, parents])[2], expected[2], 0)


def test_a_constant_initializer_may_hold_the_whole_kernel():
    kernel = normal(2, 3, 4)
    layer = TreeConv(4, kernel_initializer=keras.initializers.Constant(kernel))
    layer.build([(None, None, 2), (None, None)])
    assert_close(layer.kernel, kernel, 0)


def test_a_tree_layer_with_no_filter_may_have_weights_of_its_own():
    layer, nodes = TreeParent(), rows([3, 0, 4], 2)
    layer.add_weight(shape=())
    assert_close(layer([nodes, PARENTS]), TreeParent()([nodes, PARENTS]), 0)
