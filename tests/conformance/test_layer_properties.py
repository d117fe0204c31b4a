"""What holds for every layer over steps, on random rows. The samples come from `layers.py`."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.axes import added, only
from tests.conformance.layers import SAMPLES
from tests.helpers import assert_close, flat, rows, set_xla

RAGGED = {x.name: x for x in SAMPLES if getattr(x.x, "ragged_rank", 0) == 1}
each_layer = pytest.mark.parametrize("name", RAGGED)
quick = settings(
    max_examples=8, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)
lengths = st.lists(st.integers(0, 7), min_size=1, max_size=5)


@functools.cache
def built(name, policy=None):
    keras.config.set_dtype_policy(policy or "float32")
    try:
        model = RAGGED[name].model()
    finally:
        keras.config.set_dtype_policy("float32")
    if policy:
        model.set_weights(built(name).get_weights())
    return model.layers[-1]


def inputs_of(name, x, row_lengths):
    """`x`, and for a layer over trees, binary trees in the form of `x`."""
    if RAGGED[name].links is None:
        return RAGGED[name].join(x)
    parents = tf.cast((tf.ragged.range(row_lengths) - 1) // 2, "int32")
    return [x, parents]


def run(layer, name, x, row_lengths, mask=None, training=False, scale=1):
    """The output, and the gradients of the flat or padded input and of the weights."""
    values = flat(x)
    if mask is not None:
        x._keras_mask = mask
    with tf.GradientTape() as tape:
        tape.watch(values)
        y = real_steps(layer(inputs_of(name, x, row_lengths), training=training))
        loss = tf.reduce_sum(tf.sin(scale * tf.cast(flat(y), "float32") + 1))
    found = tape.gradient(loss, [values, *layer.trainable_variables], unconnected_gradients="zero")
    return [y, *map(tf.convert_to_tensor, found)]


def real_steps(y):
    mask = getattr(y, "_keras_mask", None)
    return y if mask is None else tf.ragged.boolean_mask(y, mask)


def batch(name, row_lengths):
    return rows(row_lengths, *RAGGED[name].x.shape[2:])


@each_layer
@quick
@given(lengths=lengths, spoiler=st.sampled_from([np.nan, np.inf, 1e30]))
@pytest.mark.slow
def test_a_row_alone_gives_what_it_gives_among_spoiled_rows(name, lengths, spoiler):
    x, middle = batch(name, lengths), len(lengths) // 2
    own = (x.value_rowids() == middle)[:, None]
    y, d_x, *_ = run(built(name), name, x.with_values(tf.where(own, x.values, spoiler)), lengths)
    alone = run(built(name), name, x[middle : middle + 1], lengths[middle : middle + 1])
    assert_close(y[middle : middle + 1], alone[0])
    assert_close(d_x[own[:, 0]], alone[1])


@each_layer
@quick
@given(lengths=lengths, before=st.integers(0, 2), after=st.integers(0, 2))
@pytest.mark.slow
def test_masked_nan_agrees_with_ragged(name, lengths, before, after):
    x, paddings = batch(name, lengths), [[0, 0], [before, after]]
    mask = tf.pad(tf.sequence_mask(lengths), paddings)
    padded = tf.pad(x.to_tensor(np.nan), [*paddings, [0, 0]], constant_values=np.nan)
    y, d_x, *d_weights = run(built(name), name, padded, lengths, mask)
    assert not d_x.numpy()[~mask].any()
    for pair in zip([y, d_x[mask], *d_weights], run(built(name), name, x, lengths), strict=True):
        assert_close(*pair)


@added(name=only(RAGGED, lambda name: name in ("conv", "tree")))  # `test_ops.py` compiles each op
@quick
@given(lengths=lengths)
@pytest.mark.slow
def test_compiled_agrees_with_plain(name, lengths):
    results = []
    for mode in (True, False):
        with set_xla(mode):
            results.append(run(built(name), name, batch(name, lengths), lengths))
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@each_layer
@pytest.mark.slow
@pytest.mark.full  # `test_ops.py` traces each op
def test_a_traced_training_step_agrees_with_eager_calls(name):
    layer = built(name)
    spec = tf.RaggedTensorSpec([None, None, *RAGGED[name].x.shape[2:]], ragged_rank=1)
    traced = tf.function(lambda x: run(layer, name, x, x.row_lengths(), training=True), [spec])
    for lengths in ([3, 0, 600], [], [0]):
        x = batch(name, lengths)
        expected = run(layer, name, x, x.row_lengths())  # first, since training moves any state
        for pair in zip(traced(x), expected, strict=True):
            assert_close(*pair, 1e-4)


@added(
    name=only(RAGGED, lambda name: name != "on_padded"),  # whose time is nearly all Keras's
    half=["mixed_bfloat16", "mixed_float16"],  # `test_ops.py` starts at float16
)
@settings(quick, max_examples=2)
@given(lengths=st.lists(st.integers(1000, 3000), min_size=4, max_size=6))
@pytest.mark.slow
@pytest.mark.full  # `test_ops.py` checks each op in half precision
def test_half_precision_tracks_float32_on_long_batches(name, half, lengths):
    policy, tolerance = half, 0.01 if half == "mixed_float16" else 0.05
    x = tf.cast(tf.cast(batch(name, lengths), policy.removeprefix("mixed_")), "float32")
    # A long row's softmax is near 0.001. Unscaled, the gradient that arrives is a constant but for
    # its last bits, and the one that leaves is below the range of float16.
    scale = 64 if name == "softmax" else 1
    layers = (built(name, policy), built(name))
    narrow, wide = (run(layer, name, x, lengths, scale=scale) for layer in layers)
    for found, expected in zip(narrow, wide, strict=True):
        found, expected = (np.asarray(flat(y)).astype("float64") for y in (found, expected))
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@each_layer
@quick
@given(lengths=lengths, padded=st.booleans())
@pytest.mark.slow
@pytest.mark.full  # `test_layers.py` checks it on fixed rows
def test_the_declared_spec_is_the_actual_one(name, lengths, padded):
    x = batch(name, lengths)
    given = [x] if RAGGED[name].links is None else inputs_of(name, x, lengths)
    given = [y.to_tensor(-1) if padded else y for y in given]
    symbolic = [keras.KerasTensor(y.shape, y.dtype.name, ragged=not padded) for y in given]
    declared, actual = (
        built(name)(y if len(y) > 1 else RAGGED[name].join(*y)) for y in (symbolic, given)
    )
    assert declared.dtype == actual.dtype.name
    if name in ("to_padded", "to_ragged"):  # where the values decide the number of steps
        assert actual.shape.is_compatible_with(declared.shape)
    else:
        assert declared.shape == tuple(actual.shape)
    assert declared.ragged == isinstance(actual, tf.RaggedTensor)
