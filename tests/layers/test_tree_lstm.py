"""TreeLSTM."""

import contextlib
import gc
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests import references
from tests.axes import added
from tests.conformance.layers import EDGES, PARENTS, RAGGED
from tests.helpers import as_list, assert_close, normal, rows
from tfops import raw
from tfops.layers import SpectralNorm, TreeLSTM, TreePool

slow = pytest.mark.slow
# Each place where the op may run has a loop of its own. (The context, and how to trace.)
PLACES = [
    pytest.param((contextlib.nullcontext, None), id="eager"),
    pytest.param((contextlib.nullcontext, {}), id="graph", marks=slow),
    pytest.param((tfops.without_xla, {}), id="portable", marks=slow),
    pytest.param(
        (contextlib.nullcontext, {"jit_compile": True}), id="xla", marks=[slow, pytest.mark.full]
    ),
]


def random_trees(lengths):
    """In no order, with up to three children to a node, and deep as well as wide."""
    rng, forests = np.random.default_rng(0), []
    for n in lengths:
        up, free = [], [-1, -1]
        for node in range(n):
            up.append(free.pop(rng.integers(len(free))))
            free += [node] * 3
        up, place = np.array(up, int), rng.permutation(n)
        forests.append(np.where(up < 0, -1, place[up])[np.argsort(place)])
    return tf.RaggedTensor.from_row_lengths(np.concatenate(forests), lengths)


@pytest.mark.usefixtures("op_by_op")
@added(place=PLACES, branching=[None, 3], cells=[True, False])
def test_values_and_gradients_equal_a_recursion(branching, place, cells):
    context, tracing = place
    lengths, n = [9, 0, 1, 520, 2], branching or 1
    parents, upstream = random_trees(lengths), normal(532, 4 if cells else 2, dtype="float64")
    options = {"branching": branching, "return_state": cells}
    shapes = [(532, 3), (3, 8), (2 * n, 2 * (n + 3)), (8,)]
    arrays = [normal(*shape, seed=1, dtype="float64") for shape in shapes]

    def run(x, *weights):
        with tf.GradientTape() as tape, context():
            tape.watch([x, *weights])
            y = raw.tree_lstm(parents.with_values(x), parents, *weights, **options)
            y = tf.concat([part.values for part in tf.nest.flatten(y)], 1)
        return y, tape.gradient(y, [x, *weights], tf.constant(upstream))

    def recursion(x, *weights):
        nodes = np.split(x, np.cumsum(lengths)[:-1])
        return np.concatenate(references.tree_lstm(nodes, as_list(parents), *weights, **options))

    tensors = [tf.constant(x) for x in arrays]
    if tracing is not None:
        run = tf.function(run, **tracing).get_concrete_function(*tensors)
    found, gradients = run(*tensors)
    assert_close(found, recursion(*arrays), 1e-12)
    for i, gradient in enumerate(gradients):  # a complex step gives a derivative to rounding
        direction = normal(*shapes[i], seed=2, dtype="float64")
        moved = [x + (1e-20j * direction if i == j else 0j) for j, x in enumerate(arrays)]
        slope = np.sum(recursion(*moved).imag * upstream) / 1e-20
        assert_close(np.sum(gradient * direction), slope, 1e-10)


@pytest.mark.usefixtures("op_by_op")
@pytest.mark.parametrize("options", [{}, {"branching": 1}, {"use_bias": False}], ids=str)
def test_a_chain_gives_keras_lstm_from_the_leaf_to_the_root(options):
    x, chain = normal(2, 6, 3), np.tile([1, 2, 3, 4, 5, -1], (2, 1))
    theirs = keras.layers.LSTM(4, return_sequences=True, use_bias=options.get("use_bias", True))
    ours = TreeLSTM(4, **options)
    theirs(x), ours([x, chain])
    assert [(w.name, w.shape) for w in ours.weights] == [(w.name, w.shape) for w in theirs.weights]
    if ours.use_bias:
        assert_close(ours.bias, theirs.cell.bias, 0)
    ours.set_weights(theirs.get_weights())
    assert_close(ours([x, chain]), theirs(x))


@pytest.mark.usefixtures("op_by_op")
def test_the_roots_cell_is_that_of_keras_lstm():
    x, chain = normal(2, 4, 3), np.tile([1, 2, 3, -1], (2, 1))
    theirs, ours = keras.layers.LSTM(4, return_state=True), TreeLSTM(4, return_state=True)
    inputs = [keras.Input((4, 3)), keras.Input((4,), dtype="int32")]
    model = keras.Model(inputs, [TreePool("root")([y, inputs[1]]) for y in ours(inputs)])
    theirs.build(x.shape), theirs.set_weights(ours.get_weights())
    for pair in zip(
        keras.Model.from_config(model.get_config()).outputs, model.outputs, strict=True
    ):
        assert pair[0].shape == pair[1].shape == (None, 4)
    for pair in zip(model([x, chain]), theirs(x)[1:], strict=True):
        assert_close(*pair)


@pytest.mark.usefixtures("op_by_op")
def test_padded_cells_have_the_mask():
    layer, mask = TreeLSTM(2, return_state=True), tf.sequence_mask(RAGGED.row_lengths())
    padded = layer([RAGGED.to_tensor(9.0), PARENTS.to_tensor(-1)], mask=[mask, None])
    for found, wanted in zip(padded, layer([RAGGED, PARENTS]), strict=True):
        assert_close(tf.ragged.boolean_mask(found, found._keras_mask), wanted)


@pytest.mark.usefixtures("op_by_op")
def test_an_edge_set_orders_siblings_by_their_edges():
    x, edges, layer = rows([4], 2), np.array([[[1, 4], [1, 2], [1, 3]]]), TreeLSTM(2, branching=3)
    found = layer([x, edges])
    assert_close(found, references.tree_lstm(as_list(x), None, *layer.get_weights(), 3, edges))


@pytest.mark.usefixtures("op_by_op")
def test_padded_nodes_give_what_ragged_ones_do():
    layer = TreeLSTM(2, branching=2)
    wanted = layer([RAGGED, PARENTS]).to_tensor()
    mask = tf.sequence_mask(RAGGED.row_lengths())
    assert_close(layer([RAGGED.to_tensor(9.0), PARENTS.to_tensor(-1)], mask=[mask, None]), wanted)
    assert_close(layer([RAGGED.to_tensor(9.0), EDGES])[::2], wanted[::2])


@slow
@pytest.mark.parametrize("training", [True, False])
def test_batches_with_no_nodes_or_no_edges(training):
    layer = TreeLSTM(2)
    for lengths in [], [0, 0], [1, 1]:
        x = rows(lengths, 3)
        with tf.GradientTape() as tape:
            y = layer([x, x.with_values(tf.fill([sum(lengths)], -1))], training=training).values
        assert y.shape == (sum(lengths), 2)
        assert not tape.gradient(y, layer.recurrent_kernel).numpy().any()


@pytest.mark.usefixtures("op_by_op")
def test_spectral_norm_covers_both_kernels():
    layer = SpectralNorm(TreeLSTM(2, branching=2))
    found = layer([RAGGED, PARENTS])
    *kernels, bias = layer.layer.get_weights()
    kernels = [x / np.linalg.norm(x, 2) for x in kernels]
    assert_close(found, references.tree_lstm(as_list(RAGGED), as_list(PARENTS), *kernels, bias, 2))


@pytest.mark.full
def test_the_root_learns_from_a_distant_leaf():
    keras.utils.set_random_seed(0)
    targets = np.arange(16) % 2
    leaves = tf.ragged.constant([[2] * (5 + i % 3) + [y] for i, y in enumerate(targets)], "int32")
    chains = tf.ragged.range(-1, tf.cast(leaves.row_lengths(), "int32") - 1)
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = TreeLSTM(8)([keras.layers.Embedding(3, 4)(ids), parents])
    model = keras.Model([ids, parents], keras.layers.Dense(1)(TreePool("root")([x, parents])))
    model.compile(keras.optimizers.Adam(0.03), keras.losses.BinaryCrossentropy(True))
    data = tf.data.Dataset.from_tensors(((leaves, chains), targets)).repeat(80)
    model.fit(data, shuffle=False, verbose=0)
    assert (model.predict([leaves, chains], verbose=0)[:, 0] > 0).tolist() == targets.tolist()


@slow
def test_where_nothing_can_raise_too_many_children_spoil_their_tree_alone():
    x, layer = rows([3, 2], 2), TreeLSTM(2, branching=1)
    layer.build([x.shape, (None, None)])
    run = tf.function(lambda *inputs: layer(list(inputs)), jit_compile=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that ragged rows compile again for each batch
        found = run(x, tf.ragged.constant([[-1, 0, 0], [-1, 0]]))
    assert np.isnan(found[0]).all()
    assert_close(found[1:], layer([x[1:], tf.ragged.constant([[-1, 0]])]))


@slow
@pytest.mark.full  # TensorFlow takes minutes to differentiate the loaded loops twice
def test_a_reloaded_export_has_second_derivatives_under_a_persistent_tape(tmp_path):
    x = keras.Input((None, RAGGED.shape[-1]), ragged=True)
    parents = keras.Input((None,), dtype="int32", ragged=True)
    model = keras.Model([x, parents], TreeLSTM(2)([x, parents]))
    tfops.export_saved_model(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)

    def derivatives(run):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(RAGGED.values)
            y = run([RAGGED, tf.cast(PARENTS, tf.int32)]).values
            first = tape.gradient(y, RAGGED.values)
        return first, tape.gradient(first, RAGGED.values)

    gc.collect()  # the graphs that were traced for the export
    for found, expected in zip(derivatives(loaded.serve), derivatives(model), strict=True):
        assert_close(found, expected)
