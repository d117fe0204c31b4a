"""Testing that a model's result for a row depends on that row alone."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._keras.advice import for_ragged_rows
from tfops._keras.padding_values import padding_values
from tfops._keras.private import Call, mask_of, replay, with_mask
from tfops._keras.shapes import is_ragged, shapes_of
from tfops._keras.sources import unwrapped_to_ours
from tfops._keras.sublayers import held_by, is_graph, is_plain_graph, walk

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
ZEROS = 5  # how many steps are added to a dense input


class _Trial(NamedTuple):
    row: int
    how: str  # for the error
    inputs: list[Any]
    cut: slice | None = None  # the steps that are left, if padding was taken off


def check_rows(model: keras.Layer, inputs: Any, *, tolerance: float | None = None) -> None:
    """Raise `ValueError` if a row's result depends on the other rows, or on its padding.

    The model runs in inference on `inputs`, and then on the first, last, shortest and longest row
    alone. Those rows also run with the zeros at their ends taken off, if the model's layers take
    shorter rows, and with zeros added to each dense input of unknown length. In a model with no
    `keras.Input`, that means integer ids, if the model takes longer rows of them. A `Masking`
    layer's value stands in for zero. For a Functional or Sequential model, the error names the
    first layer whose result changes, or the wrapper that a layer needs for ragged rows. No weight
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

    # A graph may list its inputs in another order than the batch.
    places = [next(i for i, y in enumerate(declared) if y is x) for x in declared and model.inputs]
    replays = is_plain_graph(model) and len(declared) == len(batch)

    def calls(batch: list[Any]) -> list[tuple[Any, list[Any]]]:
        return _calls(model, [batch[i] for i in places]) if replays else []

    try:
        outputs = run(batch)
    except (AttributeError, TypeError, ValueError):
        calls(batch)  # which names a layer that can't take ragged rows
        raise
    if not all(y.shape[:1] == batch[0].shape[:1] for y in outputs):
        raise ValueError(
            f"`model` must give a result for each row. Received: shapes {shapes_of(outputs)}"
        )
    values = padding_values(model, batch)
    if len(places) == len(batch):
        values = [values[places.index(i)] for i in range(len(batch))]

    for trial in _trials(batch, declared, _growing(model, batch, declared, values, run), values):

        def differ(whole: list[Any], alone: list[Any], trial: _Trial = trial) -> bool:
            return any(_differ(a, b, trial, tolerance) for a, b in zip(whole, alone, strict=True))

        try:
            # A model refuses a length that it wasn't declared with, though its layers may not.
            found = calls(trial.inputs)[-1][1] if trial.cut and replays else run(trial.inputs)
        except (ValueError, tf.errors.InvalidArgumentError):
            if trial.cut:
                continue
            raise
        if differ(outputs, found):
            pairs = zip(calls(batch), calls(trial.inputs), strict=True)
            first = next((layer for (layer, a), (_, b) in pairs if differ(a, b)), model)
            paths = {id(layer): path for path, layer in walk(model)}
            path = "/".join(paths.get(id(first), [first.name]))
            raise ValueError(
                "`model` must give a row the same result in any batch and under any padding. "
                f"Received: another result for row {trial.row} {trial.how}"
                + (f", first from the layer `{path}`" if path else "")
            )


def _growing(
    model: keras.Layer, batch: list[Any], declared: list[Any], values: list[Any], run: Any
) -> list[bool]:
    """For each input, whether padding can be added to it.

    It must be dense, with an unknown length and no other unknown size. That rules out images.
    """
    grows = [not x.ragged and x.shape[1:2] == (None,) and None not in x.shape[2:] for x in declared]
    if any(grows) or isinstance(model, keras.Function):
        return grows
    grows = [not is_ragged(x) and x.shape.rank == 2 and x.dtype.is_integer for x in batch]
    try:
        run(_longer(batch, grows, values))
    except (ValueError, tf.errors.InvalidArgumentError):  # the model takes only this length
        return []
    return grows


def _trials(
    batch: list[Any], declared: list[Any], grows: list[bool], values: list[Any]
) -> Iterator[_Trial]:
    lengths = np.sum([_lengths(*pair) for pair in zip(batch, values, strict=True)], 0)
    copies = (declared[0].shape[0] if declared else None) or 1  # to fill a fixed batch size
    for row in dict.fromkeys([0, len(lengths) - 1, int(lengths.argmin()), int(lengths.argmax())]):
        alone = [_changed(x, tf.gather, [row] * copies) for x in batch]
        yield _Trial(row, "when it runs alone", alone)
        if any(grows):
            yield _Trial(row, "when zeros follow it", _longer(alone, grows, values))
        for cut, shorter in _shorter(alone, values):
            yield _Trial(row, "when its zeros are taken off", shorter, cut)


def _is_real(x: tf.Tensor, value: Any) -> Any:
    return x.numpy() != (value.encode() if isinstance(value, str) else value)


def _lengths(x: Any, value: Any) -> Any:
    """The number of values in each row. In a dense input, padding doesn't count."""
    real = tf.ones_like(x, tf.int32) if is_ragged(x) else _is_real(x, value).astype("int32")
    return tf.reduce_sum(real, list(range(1, x.shape.rank))).numpy()


def _longer(batch: list[Any], grows: list[bool], values: list[Any]) -> list[Any]:
    def longer(x: tf.Tensor, value: Any) -> tf.Tensor:
        value = np.array(False if x.dtype == tf.bool else value).astype(x.dtype.as_numpy_dtype)
        return tf.concat([x, np.full([x.shape[0], ZEROS, *x.shape[2:]], value)], 1)

    given = zip(batch, grows, values, strict=True)
    return [_changed(x, longer, value) if grow else x for x, grow, value in given]


def _shorter(row: list[Any], values: list[Any]) -> Iterator[tuple[slice, list[Any]]]:
    """Cut the padding off both ends of a row. Inputs of one length are cut alike."""
    widths = [None if is_ragged(x) or x.shape.rank not in (2, 3) else x.shape[1] for x in row]
    for width in dict.fromkeys(filter(None, widths)):
        chosen = [own == width for own in widths]
        real = [
            _is_real(x[0], value).reshape(width, -1).any(1)
            for x, value in itertools.compress(zip(row, values, strict=True), chosen)
        ]
        places = np.flatnonzero(np.any(real, 0))
        if len(places) and (cut := slice(places[0], places[-1] + 1)) != slice(0, width):
            parts = zip(row, chosen, strict=True)
            yield cut, [_changed(x, getitem, np.s_[:, cut]) if take else x for x, take in parts]


def _changed(x: Any, change: Callable[..., Any], *arguments: Any) -> Any:
    mask, y = mask_of(x), change(x, *arguments)
    return y if mask is None else with_mask(y, change(mask, *arguments))


@contextlib.contextmanager
def _unchanged(layer: keras.Layer) -> Iterator[None]:
    held = [x for _, below in walk(layer) for x in held_by(below)]
    # The scope covers Keras's variables, but not TensorFlow's own.
    saved = [(x, x.numpy()) for x in held if isinstance(x, tf.Variable)]
    try:
        with keras.StatelessScope():
            yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def _copied(tensors: Any) -> Any:
    """MultiHeadAttention takes the mask off its input."""
    return keras.tree.map_structure(lambda x: _changed(x, tf.identity), tensors)


def _run(layer: keras.Layer, inputs: Any) -> Any:
    with _unchanged(layer):
        return layer(_copied(inputs), training=False)


def _tensors(outputs: Any) -> list[Any]:
    return list(filter(tf.is_tensor, keras.tree.flatten(outputs)))


def _differ(whole: Any, alone: Any, trial: _Trial, tolerance: float) -> bool:
    """Whether the row's result differs between the two runs.

    With a mask, this compares the real steps. With none, it compares the entries that both have.
    """
    row = trial.row
    if not whole.shape.rank or alone.shape[0] not in (1, whole.shape[0]) or row >= whole.shape[0]:
        return False  # inside a model, a tensor may have no rows
    if _is_masked(whole) and _is_masked(alone):
        whole, alone = (
            tf.ragged.boolean_mask(y, tf.cast(mask_of(y), tf.bool)) for y in (whole, alone)
        )
    elif trial.cut and not is_ragged(whole) and whole.shape[1:2] != alone.shape[1:2]:
        if alone.shape[1] != trial.cut.stop - trial.cut.start and trial.cut.start:
            return False  # the steps no longer line up
        whole = whole[:, trial.cut.start :]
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


def _calls(model: keras.Model, batch: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Run the graph of `model`. Returns each operation with its outputs, and the model last."""
    found = []

    def step(call: Call, value_of: Callable[[Any], Any]) -> list[Any]:
        args, kwargs = call.filled(value_of)
        try:
            outputs = keras.tree.flatten(call.operation(*args, **kwargs))
        except (AttributeError, TypeError, ValueError) as error:
            layer, given = call.operation, keras.tree.flatten((args, kwargs))
            if hasattr(unwrapped_to_ours(layer), "_steps_position") or not any(
                map(is_ragged, given)
            ):
                raise
            raise ValueError(
                "Each layer of `model` that gets ragged rows must take them: "
                f"{for_ragged_rows(layer)}. Received: the {type(layer).__name__} `{layer.name}`"
            ) from error
        found.append((call.operation, _copied(_tensors(outputs))))
        return outputs

    def enter(x: Any, declared: keras.KerasTensor) -> Any:
        return x if x.dtype == declared.dtype else tf.cast(x, declared.dtype)

    with _unchanged(model):
        outputs = replay(model, _copied(batch), step, enter)
    return [*found, (model, _tensors(outputs))]
