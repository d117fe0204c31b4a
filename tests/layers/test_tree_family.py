"""TreeCoding, TreePool and TreeParent."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests import references
from tests.conformance.layers import EDGES, PARENTS
from tests.helpers import as_list, assert_close, normal, rows
from tfops import raw
from tfops.layers import TreeCoding, TreeConv, TreeParent, TreePool

pytestmark = pytest.mark.usefixtures("op_by_op")

POOL_TYPES = ["max", "sum", "average", "mean", "sqrt", "root", "three_way"]
LENGTHS = [9, 0, 1, 40, 2, 25]
slow = pytest.mark.slow


def random_forests(reach):
    """In no order. A node's parent is among the `reach` made before it."""
    rng, forests = np.random.default_rng(reach), []
    for n in LENGTHS:
        up, place = (
            rng.integers(np.maximum(np.arange(n) - reach, -1), np.arange(n)),
            rng.permutation(n),
        )
        forests.append(np.where(up < 0, -1, place[up])[np.argsort(place)])
    return tf.RaggedTensor.from_row_lengths(np.concatenate(forests), LENGTHS)


@pytest.mark.parametrize("reach", [1, 3, 40])
def test_coding_and_parent_on_random_forests(reach):
    x, parents, layer = rows(LENGTHS, 3), random_forests(reach), TreeCoding()
    layer.build([x.shape, parents.shape])
    weights = [normal(*w.shape, seed=i) for i, w in enumerate(layer.weights)]
    layer.set_weights(weights)
    lists = as_list(x), as_list(parents)
    assert_close(layer([x, parents]), references.tree_coding(*lists, *weights))
    assert_close(TreeParent()([x, parents]), references.tree_parent(*lists), 0)


@pytest.mark.parametrize(
    ("pool_type", "fraction"),
    [*((kind, 0.6) for kind in POOL_TYPES), *(("three_way", x) for x in (0, 0.2, 1))],
)
@slow
def test_pooling_on_random_forests(pool_type, fraction):
    x, layer = rows(LENGTHS, 3), TreePool(pool_type, top_fraction=fraction, pad_value=7.0)
    for parents in map(random_forests, (1, 3, 40)):
        expected = references.tree_pool(as_list(x), as_list(parents), pool_type, fraction, 7.0)
        assert_close(layer([x, parents]), expected)


@pytest.mark.parametrize(("fraction", "levels", "top"), [(0.6, 5, 3), (0.55, 100, 55)])
@slow
def test_a_depth_on_the_line_is_not_in_the_top(fraction, levels, top):
    parents = tf.ragged.range([-1], [levels - 1])
    depths = tf.cast(parents + 1, "float32")[..., None]
    found = raw.tree_pool(depths, parents, "three_way", top_fraction=fraction)
    assert found.numpy().tolist() == [[top - 1, levels - 1, levels - 1]]


def test_the_weights_of_the_coding_layer():
    layer = TreeCoding()
    layer.build([(None, None, 3), (None, None)])
    found = [(w.name, w.shape) for w in layer.weights]
    assert found == [("kernel", (3, 2, 3)), ("bias", (3,)), ("combination", (3, 2, 3))]
    assert_close(layer.combination, np.stack([np.eye(3) / 2] * 2, 1), 0)


@pytest.mark.parametrize(
    "make",
    [
        TreeParent,
        lambda: TreeCoding(use_bias=False),
        lambda: TreePool("three_way", top_fraction=0.3),
    ],
    ids=["parent", "coding", "pool"],
)
@slow
def test_every_form_of_a_tree_agrees(make):
    nodes, layer = rows([3, 1, 4], 2), make()
    parents = tf.ragged.constant([[-1, 0, 0], [-1], [1, -1, 1, 2]])
    expected = layer([nodes, parents])
    assert_close(layer([nodes, EDGES]), expected)
    padded = expected.to_tensor() if isinstance(expected, tf.RaggedTensor) else expected
    assert_close(layer([nodes.to_tensor(np.nan), EDGES]), padded)
    mask = [tf.sequence_mask([3, 1, 4]), None]
    assert_close(layer([nodes.to_tensor(np.nan), parents.to_tensor(99)], mask=mask), padded)


@slow
def test_siblings_are_in_the_order_of_their_edges():
    x, edges, layer = rows([4], 2), np.array([[[1, 4], [1, 2], [1, 3]]]), TreeCoding()
    found = layer([x, edges])
    assert_close(found, references.tree_coding(as_list(x), None, *layer.get_weights(), edges))
    expected = references.tree_pool(as_list(x), None, "three_way", 0.5, edge_set=edges)
    assert_close(TreePool("three_way", top_fraction=0.5)([x, edges]), expected)


@slow
def test_an_activation_with_weights_is_trained():
    layer = TreeCoding(keras.layers.PReLU(), bias_initializer=keras.initializers.Constant(-9))
    with tf.GradientTape() as tape:
        found = layer([rows([3, 0, 4], 2), PARENTS]).values
    assert np.all(tape.gradient(found, layer.activation.alpha) < 0)


@slow
def test_a_chain_and_a_star_of_a_million_nodes():
    n = 1_000_000
    links = np.concatenate([np.arange(-1, n - 1), [-1], np.zeros(n - 1, int)])
    parents = tf.RaggedTensor.from_row_lengths(links, [n, n])
    x, ones = parents.with_values(tf.fill([2 * n, 1], 0.1)), tf.ones([1, 2, 1])
    coded = raw.tree_coding(x, parents, ones, None, ones, activation=None).values[:, 0]
    assert_close(coded, np.repeat([0.2, 0.1, 0.2, 0.1], [n - 1, 1, 1, n - 1]))
    places = parents.with_values(tf.range(2.0 * n)[:, None] % n)
    found = raw.tree_pool(places, parents, "three_way", top_fraction=0.5)
    assert found.numpy().tolist() == [[n // 2 - 1, n - 1, n - 1], [0, n // 2, n - 1]]
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        down = raw.tree_parent(x, parents).values
    expected = np.repeat([0.1, 0, 0.1 * (n - 1), 0], [n - 1, 1, 1, n - 1])
    assert_close(tape.gradient(down, x.values, x.values)[:, 0], expected)


@slow
@pytest.mark.full
def test_the_whole_network_trains_and_its_export_gives_the_same_gradients(tmp_path):
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = TreeCoding()([keras.layers.Embedding(7, 4)(ids), parents])
    x = keras.layers.Add()([x, TreeParent()([x, parents])])
    x = TreePool("three_way")([TreeConv(4, activation="tanh")([x, parents]), parents])
    model = keras.Model([ids, parents], keras.layers.Dense(1)(x))
    model.compile(keras.optimizers.Adam(0.03), "mse")
    batch = [PARENTS.with_values(tf.range(7)), PARENTS]
    losses = model.fit(batch, np.array([1.0, 0, -1]), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 5
    tfops.export_saved_model(model, tmp_path)
    loaded, results = tf.saved_model.load(tmp_path), []
    for run, owner in ((model, model), (loaded.serve, loaded)):
        with tf.GradientTape() as tape:
            y = run(batch)
        results.append([y, *map(tf.convert_to_tensor, tape.gradient(y, owner.trainable_variables))])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", ["TreePool", "TreeParent"])
def test_validate_can_be_turned_off(name):
    kind = getattr(tfops.layers, name)
    inputs = [rows([2, 2], 1), tf.ragged.constant([[1, 0], [-1, 0]])]
    with pytest.raises(tf.errors.InvalidArgumentError, match="cycle"):
        kind()(inputs)
    layer = kind.from_config(kind(validate=False).get_config())
    assert_close(layer(inputs)[1:], kind()([x[1:] for x in inputs]))


def test_the_roots_of_integer_labels():
    labels = PARENTS.with_values(tf.constant([7, 8, 9, 2**40, 2**40 + 1, 5, 6], tf.int64))
    pool, expected = TreePool("root", pad_value=-1), [7, -1, 2**40 + 1]
    assert pool([labels, PARENTS]).numpy().tolist() == expected
    inputs = [keras.Input((None,), dtype=x.dtype.name, ragged=True) for x in (labels, PARENTS)]
    assert (
        keras.Model(inputs, pool(inputs)).predict_on_batch([labels, PARENTS]).tolist() == expected
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="tree 0 has 3 roots"):
        pool([labels, PARENTS * 0 - 1])


def test_a_node_with_two_parents_leaves_the_other_trees_alone():
    layer, nodes = TreeCoding(validate=False), tf.constant(normal(2, 4, 4))
    good, bad = (
        layer([nodes, tf.constant([first, [[1, 2], [1, 3], [3, 4]]])])[1]
        for first in ([[1, 2], [1, 3], [0, 0]], [[1, 3], [2, 3], [0, 0]])
    )
    assert_close(bad, good)
