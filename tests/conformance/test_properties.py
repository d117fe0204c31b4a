"""Random rows and forests against the references, and the independence of rows."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests import references
from tests.axes import XLA, added
from tests.helpers import as_list, assert_close, normal, rows
from tfops import raw

quick = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
lengths = st.lists(st.integers(0, 9), max_size=6) | st.integers(55, 70).map(lambda n: [n, 0, 1, 2])


def edge_cases(test):
    for case in ([], [0, 0], [63], [64], [1] * 71, [1] * 72):
        test = example(lengths=case)(test)
    return test


@st.composite
def forests(draw):
    """Rows of parents, with the nodes in any order."""
    result = []
    for size in draw(lengths):
        order, parents = draw(st.permutations(range(size))), np.full(size, -1)
        for i in range(1, size):
            above = draw(st.integers(-1, i - 1))
            parents[order[i]] = order[above] if above >= 0 else -1
        result.append(parents)
    return result


def with_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        y = function(x)
        loss = tf.reduce_sum(tf.sin(getattr(y, "values", y)))
    return y, x.with_values(tf.convert_to_tensor(tape.gradient(loss, x.values)))


def assert_rows_are_independent(function, x):
    """Fill every other row with NaN: the rest keep their outputs and gradients, exactly."""
    clean = with_gradient(function, x)
    for parity in (0, 1):
        spoil = (x.value_rowids() % 2 == parity)[:, None]
        spoiled = with_gradient(function, x.with_values(tf.where(spoil, np.nan, x.values)))
        for found, expected in zip(spoiled, clean, strict=True):
            assert_close(found[1 - parity :: 2], expected[1 - parity :: 2], 0)


@added(
    window=[(4, 2, 3, 1, True), (3, -1, 1, 1, False), (2, -7, 1, 2, True), (3, -2, 2, 3, False)],
    xla=XLA,
)
@quick
@edge_cases
@given(lengths=lengths)
@pytest.mark.slow
def test_sequence_conv(window, lengths):
    size, start, stride, dilation, padded = window
    x, filter = rows(lengths, 3), normal(size * 3, 2)
    padding = normal(max(0, -start) + max(0, start + (size - 1) * dilation), 3) if padded else None
    options = {
        "context_length": size,
        "context_start": start,
        "context_stride": stride,
        "dilation": dilation,
    }

    def convolve(x):
        return raw.sequence_conv(x, filter, padding, **options)

    assert_close(convolve(x), references.sequence_conv(as_list(x), filter, padding, **options))
    assert_rows_are_independent(convolve, x)


@added(kind=["max", "sum", "average", "sqrt", "first", "last"], xla=XLA)
@quick
@edge_cases
@given(lengths=lengths)
@pytest.mark.slow
def test_sequence_pool(kind, lengths):
    x = rows(lengths, 2)
    expected = references.sequence_pool(as_list(x), kind, 3.0).reshape(len(lengths), 2)
    assert_close(raw.sequence_pool(x, kind, pad_value=3.0), expected)
    assert_rows_are_independent(lambda x: raw.sequence_pool(x, kind), x)


@added(window=[(2, "paper"), (5, "paddle")], xla=XLA)
@quick
@example(parents=[])
@given(parents=forests())
@pytest.mark.slow
def test_ragged_tree_conv(window, parents):
    depth, coefficients = window
    x, filter = (
        rows([len(row) for row in parents], 2, dtype="float64"),
        normal(2, 3, 2, dtype="float64"),
    )
    links = x.with_values(np.concatenate([np.zeros(0, int), *parents]))
    options = {"max_depth": depth, "coefficients": coefficients}

    def convolve(x):
        return raw.ragged_tree_conv(x, links, filter, **options)

    assert_close(
        convolve(x), references.ragged_tree_conv(as_list(x), parents, filter, **options), 1e-12
    )
    assert_rows_are_independent(convolve, x)
