import numpy as np
import pytest
import tensorflow as tf

import tfops

LENGTHS = [*np.random.default_rng(0).lognormal(2, 1, 500).astype(int), 0, 0, 900, 3]


def examples():
    def example(i, n):
        return {"ids": tf.fill([n], i), "frames": tf.ones([2 * n, 3])}, i

    return tf.data.Dataset.from_tensor_slices((tf.range(len(LENGTHS)), LENGTHS)).map(example)


def test_every_example_comes_once_and_in_order_in_batches_that_are_as_large_as_may_be():
    batches = list(tfops.batch_by_steps(examples(), 400))
    assert np.concatenate([i for _, i in batches]).tolist() == list(range(len(LENGTHS)))
    for x, numbers in batches:
        first, rows = int(numbers[0]), len(numbers)
        assert x["ids"].to_list() == [[i] * LENGTHS[i] for i in numbers.numpy()]
        assert x["frames"].shape.as_list() == [rows, None, 3]
        assert len(x["frames"].values) <= 400 or rows == 1
        assert rows in 2 ** np.arange(8)
        twice = LENGTHS[first : first + 2 * rows]
        assert 2 * sum(twice) > 400 or len(twice) < 2 * rows


@pytest.mark.parametrize("length", [0, 5])
def test_it_streams(length):
    endless = tf.data.Dataset.from_tensors(length).repeat().map(tf.range)
    assert [x.nrows() for x in tfops.batch_by_steps(endless, 100).take(2)] == [
        16 if length else 64
    ] * 2


def test_slices_of_ragged_and_nested_batches_and_of_none():
    nested = tf.ragged.constant([[["a"], ["b", "c"]], [], [["d", "e"]], [["f"]]])
    dataset = tf.data.Dataset.from_tensor_slices((nested, nested.merge_dims(1, 2)))
    found = list(tfops.batch_by_steps(dataset, 4))
    assert [x.to_list() for x, _ in found] == [nested[:2].to_list(), nested[2:].to_list()]
    assert list(tfops.batch_by_steps(dataset.take(0), 4)) == []


@pytest.mark.parametrize(
    ("dataset", "most", "message"),
    [
        (lambda: [1], 4, r"`dataset` must be a `tf.data.Dataset`. Received: a list"),
        (lambda: tf.data.Dataset.range(3), 4, r"at least one must have an unknown length"),
        (examples, 0, r"`max_steps` must be an integer from 1"),
    ],
)
def test_bad_arguments(dataset, most, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfops.batch_by_steps(dataset(), most)
