"""Small things that many tests need."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tfops
from tfops._core import mode

ROOT = Path(__file__).parents[1]


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def rows(lengths, *features, seed=0, dtype="float32"):
    """A random ragged batch."""
    values = normal(sum(lengths), *features, seed=seed, dtype=dtype)
    return tf.RaggedTensor.from_row_lengths(values, tf.constant(lengths, tf.int64))


def as_list(x):
    """The rows of a ragged batch as arrays."""
    values, splits = x.values.numpy(), x.row_splits.numpy()
    return [values[a:b] for a, b in itertools.pairwise(splits)]


def flat(x):
    return x.flat_values if isinstance(x, tf.RaggedTensor) else x


def assert_close(found, expected, tolerance=1e-5):
    """Equal shapes, rows and values. `expected` may be a list of rows for a ragged `found`."""
    if isinstance(found, tf.RaggedTensor) and isinstance(expected, list):
        assert found.row_lengths().numpy().tolist() == [len(row) for row in expected]
        found, expected = found.values, np.concatenate(expected) if expected else found.values[:0]
    elif isinstance(found, tf.RaggedTensor):
        for splits in zip(found.nested_row_splits, expected.nested_row_splits, strict=True):
            np.testing.assert_array_equal(*splits)
        found, expected = found.flat_values, expected.flat_values
    found, expected = (np.asarray(x).astype("float64") for x in (found, expected))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)


def assert_like_each_row(ours, theirs, x, shortest=1):
    """`ours` on the ragged `x` has the outputs and gradients of `theirs` on each row alone."""
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x.values)
        found = ours(x)
        empty = flat(found)[:0]
        expected = [theirs(row[None])[0] if len(row) >= shortest else empty for row in x]
        joined = tf.concat(expected, 0)
    assert_close(found, [row.numpy() for row in expected])
    upstream = tf.constant(normal(*joined.shape))
    for pair in zip(
        tape.gradient(found.values, [x.values, *ours.trainable_weights], upstream),
        tape.gradient(joined, [x.values, *theirs.trainable_weights], upstream),
        strict=True,
    ):
        assert_close(*map(tf.convert_to_tensor, pair))


def differences(function, x, step=1e-6):
    """The Jacobian of `function` at the array `x` by central differences, `[*outputs, *x]`."""
    columns = []
    for delta in np.eye(x.size).reshape(-1, *x.shape) * step:
        columns.append((np.asarray(function(x + delta)) - function(x - delta)) / (2 * step))
    return np.stack(columns, -1).reshape(*columns[0].shape, *x.shape)


@contextlib.contextmanager
def set_xla(setting):
    tfops.set_xla(setting)
    try:
        yield
    finally:
        tfops.set_xla("auto")


def as_under_xla(on=True):
    """A context in which eager code takes the paths that it would in a caller's XLA function."""
    return mode.fixed(mode.Mode(False, False, inside_xla=True)) if on else contextlib.nullcontext()


def run_python(*arguments, **environment):
    """Run a fresh interpreter, and return the finished process once it has succeeded."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def plain(name, x):
    """`x` as the named tensors of a serving signature."""
    if not isinstance(x, tf.RaggedTensor):
        return {name: tf.convert_to_tensor(x)}
    suffixes = ["", *(f"_{level}" for level in range(1, x.ragged_rank))]
    splits = {
        f"{name}_row_splits{s}": v for s, v in zip(suffixes, x.nested_row_splits, strict=True)
    }
    return {f"{name}_values": x.flat_values, **splits}


def padded(name, x):
    """`x` as the named tensors of `serving_padded`."""
    if not isinstance(x, tf.RaggedTensor):
        return plain(name, x)
    return {name: x.to_tensor(), f"{name}_lengths": tf.cast(x.row_lengths(), "int32")}


def serve_without_tfops(jobs, directory, signature="serving_default", script="serve.py"):
    """Run each `(SavedModel path, named inputs)` in a process that can't import tfops or Keras."""
    for i, (_, inputs) in enumerate(jobs):
        np.savez(directory / f"in{i}.npz", **{k: _storable(v.numpy()) for k, v in inputs.items()})
    run_python(Path(__file__).with_name(script), directory, signature, *(path for path, _ in jobs))
    results = []
    for i in range(len(jobs)):
        with np.load(directory / f"out{i}.npz") as outputs:
            results.append(dict(outputs))
    return results


def _storable(array):
    return array.astype("S") if array.dtype == object else array


def compiled_kernels(graph_def):
    """The names of the functions in a graph that XLA must compile, or that a node asks it to."""
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]

    def marked(x):
        return "_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b

    names = [x.signature.name for x in functions if marked(x)]
    names += [x.attr["f"].func.name for x in nodes if marked(x)]
    return {re.sub(r"^__inference_(tfops_)?|_\d+$", "", name) for name in names}


def saved_graph(path):
    saved = saved_model_pb2.SavedModel.FromString((Path(path) / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0].graph_def
