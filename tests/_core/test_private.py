"""Each behaviour of TensorFlow that `tfops/_core/private.py` relies on."""

import contextlib

import pytest
import tensorflow as tf

from tfops._core.private import (
    accumulators_following,
    aligning_ragged_operands,
    choosing_ragged_values,
    gradient_scope,
    is_guarded_assert,
    is_traced_for_xla,
    makes_indexed_slices,
    off_tape,
    slicing_ragged_rows,
)


@pytest.mark.parametrize("jit", [True, False])
def test_a_callers_xla_is_seen_through_branches_and_nested_functions(jit):
    seen = []

    def look():
        seen.append(is_traced_for_xla())
        return tf.constant(0)

    @tf.function(jit_compile=jit, autograph=False)
    def outer(flag):
        return look(), tf.cond(flag, look, look), tf.function(look, autograph=False)()

    outer(tf.constant(True))
    assert seen == [jit] * 4


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_accumulators_can_be_counted(count, in_graph):
    def look(x):
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)))
            return accumulators_following([x]), accumulators_following([tf.ones([2])])

    found = (tf.function(look, autograph=False) if in_graph else look)(tf.zeros([2]))
    assert list(map(int, found)) == [count, 0]


def test_in_a_graph_a_tensor_can_be_hidden_from_tapes_alone():
    @tf.function(autograph=False)
    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = 3 * off_tape(x)
        return tape.gradient(y, x), tf.gradients(y, x)[0]

    by_tape, by_graph = gradients(tf.constant(1.0))
    assert (by_tape, float(by_graph)) == (None, 3)


@pytest.mark.parametrize("join", [tf.add, tf.maximum, lambda x, y: tf.concat([x, y], 2)])
def test_ragged_operands_can_be_replaced(join):
    x, other = (
        tf.RaggedTensor.from_row_lengths(tf.ones([3, 1]), [1, 2]),
        tf.ragged.constant([[[1.0]]], ragged_rank=1),
    )
    with aligning_ragged_operands(lambda operands: [operands[0]] * len(operands)):
        assert join(x, other).row_lengths().numpy().tolist() == [1, 2]
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        join(x, other)


def test_the_ops_of_gradients_and_of_assertions_can_be_told():
    table = tf.Variable(tf.ones([3, 2]))

    @tf.function(input_signature=[tf.TensorSpec([None], "int32")], autograph=False)
    def step(ids):
        with tf.GradientTape() as tape, tf.name_scope("mine"):
            y = tf.reduce_sum(tf.gather(tf.convert_to_tensor(table), ids))
        tf.debugging.assert_positive(y)
        slices = tape.gradient(y, table)
        found.extend([y.op, slices.values.op, slices.indices.op])

    found = []
    operations = step.get_concrete_function().graph.get_operations()
    assert [gradient_scope(op)[0] for op in found] == [0, 1, 1]
    assert all(gradient_scope(op)[1].startswith("mine/") for op in found)
    assert list(filter(makes_indexed_slices, operations)) == found[1:]
    assert [op.inputs[0].dtype for op in filter(is_guarded_assert, operations)] == [tf.bool]


def test_slicing_and_choosing_can_be_replaced():
    x = tf.ragged.constant([[1], []])
    with slicing_ragged_rows(lambda *_: "sliced"), choosing_ragged_values(lambda *_: "chosen"):
        assert (x[:, 1:], tf.where(x > 0, x, 0)) == ("sliced", "chosen")
    assert x[:, 1:].to_list() == [[], []]
