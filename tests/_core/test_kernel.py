"""A kernel gives what one plain pass gives, in blocks and on a rounded number of items."""

import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests.axes import COMPILED, PLAIN, added, only
from tests.helpers import assert_close, normal, rows
from tfops import raw
from tfops._core.kernel import LEAST_ITEMS, rounded_up

FILTER = normal(3 * 4, 4, dtype="float64")


def tree(x, filter):
    """Binary trees, so half the nodes are inner."""
    parents = (tf.ragged.range(x.row_lengths()) - 1) // 2
    return raw.ragged_tree_conv(x, parents, tf.reshape(filter, [4, 3, 4]), max_depth=3).values


OPS = {
    "grouped": lambda x, filter: raw.sequence_conv(x, filter[:6], groups=2).values,  # plain too
    "conv": lambda x, filter: raw.sequence_conv(x, filter, context_stride=2).values,
    "window": lambda x, filter: raw.sequence_window_pool(x, 2, 3).values @ filter[:4],
    "tree": tree,
    "max": lambda x, filter: raw.sequence_pool(x, "max") @ filter[:4],
    "average": lambda x, filter: raw.sequence_pool(x, "average") @ filter[:4],
    "shuffle": lambda x, filter: raw.shuffle_channel(x.values, 2) @ filter[:4],
}


def agree_with_one_pass(name, totals):
    def step(x):
        filter = tf.constant(FILTER)
        with tf.GradientTape() as tape:
            tape.watch([x.values, filter])
            y = OPS[name](x, filter)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *map(tf.convert_to_tensor, tape.gradient(loss, [x.values, filter]))]

    for total in totals:
        lengths = np.random.default_rng(total).multinomial(total, np.ones(600) / 600)
        x = rows(lengths, 4, dtype="float64")
        with tfops.without_xla():
            expected = step(x)
        for pair in zip(step(x), expected, strict=True):
            assert_close(*pair, 1e-9)


@added(name=only(OPS, lambda name: name not in ("tree", "grouped")), xla=[COMPILED, PLAIN])
@pytest.mark.slow
def test_around_each_size(name, xla):
    agree_with_one_pass(name, [0, LEAST_ITEMS - 1, LEAST_ITEMS, LEAST_ITEMS + 1, 70_001])


def test_a_plain_run_of_several_blocks():
    agree_with_one_pass("grouped", [0, 511, 512, 513, 70_001])


def test_there_are_few_sizes():
    counts = np.geomspace(1, 2**28, 200).astype("int32")
    sizes = np.array([rounded_up(tf.constant(count)) for count in counts])
    assert len(set(sizes)) == 20
    assert ((counts <= sizes) & (sizes <= np.maximum(2 * counts, LEAST_ITEMS))).all()
