"""Exporting a model, ragged or not, as a SavedModel over plain tensors."""

import os
import uuid
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfops.layers._base import last_open_axis
from tfops.raw import _checks


class _Root(tf.Module):
    """The loaded object. `tf.Module` works these two out as properties, which aren't saved."""

    variables: Any = None
    trainable_variables: Any = None


def export_saved_model(
    model: keras.Model, path: str | os.PathLike[str], *, input_signature: Any = None
) -> None:
    """Write a SavedModel that runs without tfops or Keras.

    Its `serving_default` signature holds plain named tensors. A ragged `x` becomes `x_values` and
    `x_row_splits` (int64), with `x_row_splits_1` and so on for nested rows. Inputs and outputs are
    named by their dictionary keys. Other inputs take the name of their `keras.Input`, and other
    outputs are `output_0`, `output_1`... The loaded object also has `serve`, which takes the
    model's own inputs, and `trainable_variables`.

    Args:
        model: A built model. It is exported with `training=False`.
        path: The directory to write. If the export fails, an earlier one there stays whole.
        input_signature: `tf.TensorSpec`s and `tf.RaggedTensorSpec`s, nested like the model's input.
            A model with no `keras.Input` records only its input shapes. Without this argument,
            ragged rows of single values are taken for int32 ids, and everything else for floats.

    >>> x = keras.Input((None, 1), ragged=True, name="x")
    >>> tfops.export_saved_model(keras.Model(x, tfops.layers.SequencePool("sum")(x)), "summer")
    >>> serve = tf.saved_model.load("summer").signatures["serving_default"]
    >>> splits = tf.constant([0, 2, 3], tf.int64)
    >>> serve(x_values=tf.ones([3, 1]), x_row_splits=splits)["output_0"].numpy().tolist()
    [[2.0], [1.0]]
    """
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(
            f"`model` must be a built Keras model; call it on a batch first. Received: {model!r}"
        )
    path = os.fspath(path)
    specs, given_names = _input_specs(model) if input_signature is None else (input_signature, None)
    flat_specs = tf.nest.flatten(specs)
    if not all(isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) for spec in flat_specs):
        raise TypeError(
            "`input_signature` must hold `tf.TensorSpec`s and `tf.RaggedTensorSpec`s. "
            f"Received: {input_signature!r}"
        )
    names = _names(
        specs, given_names or [getattr(spec, "name", None) for spec in flat_specs], "input"
    )
    plain_specs = _unique(
        [
            part
            for name, spec in zip(names, flat_specs, strict=True)
            for part in _plain_specs(name, spec)
        ]
    )

    @tf.function(input_signature=[specs], autograph=False)
    def serve(inputs: Any) -> Any:
        return model(inputs, training=False)

    @tf.function(input_signature=list(plain_specs.values()), autograph=False)
    def serving_default(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        remaining = iter(tensors)
        inputs = [_assemble(*pair, remaining) for pair in zip(names, flat_specs, strict=True)]
        outputs = serve(tf.nest.pack_sequence_as(specs, inputs))
        flat = tf.nest.flatten(outputs)
        named = zip(_names(outputs, [None] * len(flat), "output"), flat, strict=True)
        return _unique([part for name, x in named for part in _plain_tensors(name, x)])

    try:
        signature = serving_default.get_concrete_function()
    except Exception as error:
        error.add_note(f"The model was traced on {specs}. To change that, pass `input_signature`.")
        raise
    # Tracking the model itself would make TensorFlow trace it again, on dense tensors.
    root = _Root()
    root.serve = serve
    root.variables = list(signature.variables)
    root.trainable_variables = [variable.value for variable in model.trainable_variables]
    root.tables = _resources(model)
    _save(root, signature, path)


def _input_specs(model: keras.Model) -> tuple[Any, list[str] | None]:
    if hasattr(model, "inputs"):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        specs = keras.tree.map_structure(lambda x: _spec(x.shape, x.dtype, x.ragged), inputs)
        return specs, [x.name for x in tf.nest.flatten(inputs)]
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        raise ValueError(
            "`input_signature` must be given for a model that hasn't recorded the shape of its one "
            f"input argument. Received: None for the model `{model.name}`"
        )

    def guess(shape: Any) -> Any:
        dtype = "int32" if len(shape) > 1 and shape[-1] is None else model.variable_dtype
        return _spec(shape, dtype, ragged=last_open_axis(shape) > 0)

    return keras.tree.map_shape_structure(guess, shapes), None


def _spec(shape: Any, dtype: str, ragged: bool) -> Any:
    shape = (None, *shape[1:])
    if ragged:
        return tf.RaggedTensorSpec(shape, dtype, ragged_rank=max(last_open_axis(shape), 1))
    return tf.TensorSpec(shape, dtype)


def _names(structure: Any, given: list[Any], stem: str) -> list[str]:
    """A name for each leaf, in the order of `tf.nest.flatten`."""
    if isinstance(structure, dict):
        leaves = [(key, tf.nest.flatten(structure[key])) for key in sorted(structure)]
        return [
            f"{key}_{i}" if len(x) > 1 else str(key) for key, x in leaves for i in range(len(x))
        ]
    return [name or f"{stem}_{i}" for i, name in enumerate(given)]


def _part_names(name: str, ragged_rank: int) -> list[str]:
    deeper = [f"{name}_row_splits_{level}" for level in range(1, ragged_rank)]
    return [f"{name}_values", f"{name}_row_splits", *deeper]


def _plain_specs(name: str, spec: Any) -> list[tuple[str, tf.TensorSpec]]:
    if isinstance(spec, tf.TensorSpec):
        return [(name, tf.TensorSpec(spec.shape, spec.dtype, name))]
    values, *splits = _part_names(name, spec.ragged_rank)
    shape = [None, *spec.shape[spec.ragged_rank + 1 :]]
    return [
        (values, tf.TensorSpec(shape, spec.dtype, values)),
        *((part, tf.TensorSpec([None], tf.int64, part)) for part in splits),
    ]


def _plain_tensors(name: str, x: Any) -> list[tuple[str, tf.Tensor]]:
    if not isinstance(x, tf.RaggedTensor):
        return [(name, x)]
    parts = [x.flat_values, *(tf.cast(splits, tf.int64) for splits in x.nested_row_splits)]
    return list(zip(_part_names(name, x.ragged_rank), parts, strict=True))


def _assemble(name: str, spec: Any, tensors: Iterator[tf.Tensor]) -> Any:
    """Take one input from `tensors`, checking any row splits: they come from a client."""
    x = next(tensors)
    if isinstance(spec, tf.RaggedTensorSpec):
        for splits in reversed([next(tensors) for _ in range(spec.ragged_rank)]):
            total = x.nrows(tf.int32) if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0]
            splits = tf.cast(_checks.row_splits(name, splits, total), spec.row_splits_dtype)
            x = tf.RaggedTensor.from_row_splits(x, splits, validate=False)
    return x


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError(
            "The tensors of the signature must have distinct names. "
            f"Received: {[name for name, _ in pairs]}"
        )
    return dict(pairs)


def _resources(model: keras.Model) -> list[Any]:
    """The model's lookup tables, which a SavedModel must hold beside the variables."""
    resource = tf.saved_model.experimental.TrackableResource
    return [x for x in tf.train.TrackableView(model).descendants() if isinstance(x, resource)]


def _save(root: Any, signature: Any, path: str) -> None:
    """Save beside `path`, then move each entry in. Other files in `path` stay."""
    files = tf.io.gfile
    if files.exists(path) and not files.isdir(path):
        raise ValueError(f"`path` must be a directory. Received: the file {path!r}")
    scratch = f"{path.rstrip('/' + os.sep)}.{uuid.uuid4().hex}.tmp"
    new, old = files.join(scratch, "new"), files.join(scratch, "old")
    files.makedirs(old)
    moves: list[tuple[str, str]] = []
    try:
        tf.saved_model.save(root, new, signatures={"serving_default": signature})
        entries = files.listdir(new)
        taken = [entry for entry in entries if files.exists(files.join(path, entry))]
        if taken and not tf.saved_model.contains_saved_model(path):
            raise ValueError(
                f"`path` must not hold {taken}, unless from an earlier export. Received: {path!r}"
            )
        files.makedirs(path)
        for names, source, target in ((taken, path, old), (entries, new, path)):
            for entry in names:
                move = (files.join(source, entry), files.join(target, entry))
                files.rename(*move)
                moves.append(move)
    except BaseException:
        for source, target in reversed(moves):
            files.rename(target, source)
        files.rmtree(scratch)  # not reached if the way back fails too, so nothing is lost
        raise
    files.rmtree(scratch)
