"""Testing that a model's result for a row depends on that row alone."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._keras.quirks.copying import first_call, is_graph
from tfops._keras.quirks.masks import mask_of, with_mask
from tfops._keras.quirks.sublayers import held_by, walk
from tfops._keras.shapes import is_ragged, shapes_of

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
ZEROS = 5  # how many steps are added to a dense input


def check_rows(model: keras.Layer, inputs: Any, *, tolerance: float | None = None) -> None:
    """Raise `ValueError` if a row's result depends on the other rows, or on its padding.

    The model runs in inference on `inputs`, and then on the first, last, shortest and longest row
    alone. Those rows also run with zeros added to each dense input of unknown length. In a model
    with no `keras.Input`, that means integer ids, if the model takes longer rows of them. For a
    Functional or Sequential model, the error names the first layer whose result changes. No weight
    or other variable changes.

    Args:
        model: A built model or layer.
        inputs: One batch, as the model takes it. Give it rows of different lengths.
        tolerance: The change to allow, relative to the size of the outputs. By default it
            follows the least precise dtype in the model: 1e-4 for float32, 1e-9 for float64, 1e-2
            for float16 and 5e-2 for bfloat16.

    >>> words = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(5, 8, mask_zero=True)]
    >>> model = keras.Sequential([*words, tfops.layers.SequencePool("average")])
    >>> tfops.check_rows(model, np.array([[1, 2, 3], [4, 0, 0]]))
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}")
    if not model.built:
        raise ValueError(f"`model` must be built; call it on a batch first. Received: {model!r}")
    if tolerance is None:
        layers = [x for _, x in walk(model) if not is_graph(x)]
        tolerance = max(TOLERANCES.get(x.compute_dtype, 0.0) for x in layers)
    tolerance = checks.magnitude("tolerance", tolerance, allow_zero=True)
    declared = model.inputs if is_graph(model) else []
    if isinstance(inputs, dict) and declared and all(x.name in inputs for x in declared):
        inputs = {x.name: inputs[x.name] for x in declared}
        # Keras flattens a dict in the order of its keys.
        declared = sorted(declared, key=lambda x: x.name)
    batch = [x if is_ragged(x) else checks.dense("inputs", x) for x in keras.tree.flatten(inputs)]
    sizes = {x.shape[0] if x.shape.rank else 0 for x in batch}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "`inputs` must be tensors or arrays with the same number of rows, at least 1. "
            f"Received: shapes {shapes_of(batch)}"
        )

    def run(batch: list[Any]) -> list[Any]:
        return _tensors(_run(model, keras.tree.pack_sequence_as(inputs, batch)))

    outputs = run(batch)
    if not all(y.shape[:1] == batch[0].shape[:1] for y in outputs):
        raise ValueError(
            f"`model` must give a result for each row. Received: shapes {shapes_of(outputs)}"
        )
    for row, how, other in _trials(batch, declared, _growing(model, batch, declared, run)):

        def differ(whole: list[Any], alone: list[Any], row: int = row) -> bool:
            return any(_differ(a, b, row, tolerance) for a, b in zip(whole, alone, strict=True))

        if differ(outputs, run(other)):
            path = _at_fault(model, declared, batch, other, differ)
            raise ValueError(
                "`model` must give a row the same result in any batch and under any padding. "
                f"Received: another result for row {row} {how}"
                + (f", first from the layer `{'/'.join(path)}`" if path else "")
            )


def _growing(model: keras.Layer, batch: list[Any], declared: list[Any], run: Any) -> list[bool]:
    """For each input, whether zeros can be added to it.

    It must be dense, with an unknown length and no other unknown size. That rules out images.
    """
    grows = [not x.ragged and x.shape[1:2] == (None,) and None not in x.shape[2:] for x in declared]
    if any(grows) or isinstance(model, keras.Function):
        return grows
    grows = [not is_ragged(x) and x.shape.rank == 2 and x.dtype.is_integer for x in batch]
    try:
        run(_with_zeros(batch, grows))
    except (ValueError, tf.errors.InvalidArgumentError):  # the model takes only this length
        return []
    return grows


def _trials(batch: list[Any], declared: list[Any], grows: list[bool]) -> Iterator[Any]:
    """Yield each row to try, a description of the trial for the error, and the inputs."""
    lengths = np.sum([_lengths(x) for x in batch], 0)
    copies = (declared[0].shape[0] if declared else None) or 1  # to fill a fixed batch size
    for row in dict.fromkeys([0, len(lengths) - 1, int(lengths.argmin()), int(lengths.argmax())]):
        alone = [_changed(x, tf.gather, [row] * copies) for x in batch]
        yield row, "when it runs alone", alone
        if any(grows):
            yield row, "when zeros follow it", _with_zeros(alone, grows)


def _lengths(x: Any) -> Any:
    """The number of values in each row. In a dense input, zeros don't count."""
    real = tf.ones_like(x, tf.int32) if is_ragged(x) else tf.cast(x != tf.zeros_like(x), tf.int32)
    return tf.reduce_sum(real, list(range(1, x.shape.rank))).numpy()


def _with_zeros(batch: list[Any], grows: list[bool]) -> list[Any]:
    def longer(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, tf.zeros([x.shape[0], ZEROS, *x.shape[2:]], x.dtype)], 1)

    return [_changed(x, longer) if grow else x for x, grow in zip(batch, grows, strict=True)]


def _changed(x: Any, change: Callable[..., Any], *arguments: Any) -> Any:
    mask, y = mask_of(x), change(x, *arguments)
    return y if mask is None else with_mask(y, change(mask, *arguments))


def _run(layer: keras.Layer, inputs: Any) -> Any:
    # Copies, since MultiHeadAttention takes the mask off its input.
    inputs = keras.tree.map_structure(lambda x: _changed(x, tf.identity), inputs)
    held = [x for _, below in walk(layer) for x in held_by(below)]
    # The scope covers Keras's variables, but not TensorFlow's own.
    saved = [(x, x.numpy()) for x in held if isinstance(x, tf.Variable)]
    try:
        with keras.StatelessScope():
            return layer(inputs, training=False)
    finally:
        for variable, value in saved:
            variable.assign(value)


def _tensors(outputs: Any) -> list[Any]:
    return list(filter(tf.is_tensor, keras.tree.flatten(outputs)))


def _differ(whole: Any, alone: Any, row: int, tolerance: float) -> bool:
    """Whether the row's result differs between the two runs.

    With a mask, this compares the real steps. With none, it compares the entries that both have.
    """
    if not whole.shape.rank or alone.shape[0] not in (1, whole.shape[0]) or row >= whole.shape[0]:
        return False  # inside a model, a tensor may have no rows
    if _is_masked(whole) and _is_masked(alone):
        whole, alone = (
            tf.ragged.boolean_mask(y, tf.cast(mask_of(y), tf.bool)) for y in (whole, alone)
        )
    a, b = (tf.gather(y, [min(row, y.shape[0] - 1)]) for y in (whole, alone))
    if is_ragged(a):
        a, b = a.to_tensor(), b.to_tensor()
        if a.shape != b.shape:
            return True
    common = tuple(map(slice, map(min, a.shape, b.shape)))
    a, b = a.numpy()[common], b.numpy()[common]
    if not whole.dtype.is_floating:
        return not np.array_equal(a, b)
    # Scale the tolerance by a typical size. The largest may be that of a masked logit.
    sizes = np.unique(np.abs(np.asarray(getattr(whole, "flat_values", whole), float)))
    usual = np.quantile([0, *sizes[np.isfinite(sizes)]], 0.9, method="lower")
    return not np.allclose(a.astype(float), b.astype(float), tolerance, tolerance * usual, True)


def _is_masked(y: Any) -> bool:
    mask = mask_of(y)
    return mask is not None and mask.shape.rank > 1 and mask.shape[:2] == y.shape[:2]


def _at_fault(model: Any, declared: list[Any], whole: Any, alone: Any, differ: Any) -> list[str]:
    """The names on the way to the first layer whose result changes, as far as the graph tells."""
    if declared:
        calls = (_calls(model, declared, x) for x in (whole, alone))
        for (layer, x, y), (_, other_x, other_y) in zip(*calls, strict=True):
            if differ(y, other_y):
                inner = layer.inputs if is_graph(layer) and len(layer.inputs) == 1 else []
                return [layer.name, *_at_fault(layer, inner, x, other_x, differ)]
    return []


def _calls(model: keras.Model, declared: list[Any], batch: list[Any]) -> Iterator[Any]:
    """Each operation with its inputs and outputs. A shared layer counts by its first call."""
    if isinstance(model, keras.Sequential):
        x = batch[0] if len(declared) == 1 else batch
        for layer in model.layers:
            y = _run(layer, x)
            yield layer, _tensors(x), _tensors(y)
            x = y
        return
    known, calls = {id(x): x for x in declared}, []
    for operation in model.operations:
        inputs, outputs = first_call(operation)
        if inputs and all(id(x) in known for x in inputs):
            known |= {id(y): y for y in outputs}
            calls.append((operation, inputs, outputs))
    everything = keras.Model(declared, list(known.values()), name="check_rows")
    values = dict(zip(known, _tensors(_run(everything, batch[: len(declared)])), strict=True))
    for operation, *ends in calls:
        yield operation, *([values[id(x)] for x in end] for end in ends)
