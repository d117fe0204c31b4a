"""Each behaviour of TensorFlow that `tfops/_core/private.py` relies on."""

import contextlib

import pytest
import tensorflow as tf

from tfops._core.private import accumulators_following, is_traced_for_xla, off_tape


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
