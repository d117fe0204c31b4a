"""Exporting a model, ragged or not, as a SavedModel over plain tensors."""

import os
import warnings
from typing import Any

import keras
import tensorflow as tf

from tfops._core.mode import exporting
from tfops._export.saving import save
from tfops._export.signature import signatures
from tfops._export.specs import as_last_called, fills, input_specs
from tfops._keras.step_layer import unmasked_layers

HALVES = (tf.float16, tf.bfloat16)


class _Root(tf.Module):
    """The object that is saved.

    It isn't a `tf.Module`, whose `variables` and `trainable_variables` are properties and so aren't
    saved.
    """

    variables: Any = None
    trainable_variables: Any = None


def export_saved_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    jit_compile: bool = False,
) -> None:
    """Write a SavedModel that runs without tfops or Keras.

    Its `serving_default` signature holds plain named tensors. A ragged `x` becomes `x_values` and
    `x_row_splits` (int64), with `x_row_splits_1` and so on for nested rows. Inputs and outputs are
    named by their dictionary keys. Other inputs take the name of their `keras.Input`, and other
    outputs are `output_0`, `output_1`... Where the ragged tensors have one level, `serving_padded`
    takes and gives each as `x`, padded at the end, and `x_lengths` (int32). It takes the lengths of
    a masked model's dense rows too. The loaded object also has `serve`, which takes the model's own
    inputs, and `trainable_variables`.

    Args:
        model: A built model. It is exported with `training=False`.
        path: The directory to write. If the export fails, an earlier one there stays whole.
        input_signature: `tf.TensorSpec`s and `tf.RaggedTensorSpec`s, nested like the model's input.
            A model with no `keras.Input` records only its input shapes. Without this argument,
            ragged rows of single values are taken for int32 ids, and everything else for floats.
        jit_compile: Whether to keep XLA-compiled code, which TensorFlow Serving refuses by default.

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
    if not isinstance(jit_compile, bool):
        raise TypeError(
            f"`jit_compile` must be True or False. Received: jit_compile={jit_compile!r}"
        )
    path = os.fspath(path)
    specs, given_names = input_specs(model) if input_signature is None else (input_signature, None)
    if not all(isinstance(x, tf.TensorSpec | tf.RaggedTensorSpec) for x in tf.nest.flatten(specs)):
        raise TypeError(
            "`input_signature` must hold `tf.TensorSpec`s and `tf.RaggedTensorSpec`s. "
            f"Received: {input_signature!r}"
        )
    serve, functions, unmasked = _trace(model, specs, given_names, jit_compile)
    if input_signature is None and (ragged := as_last_called(model, specs, unmasked)) is not None:
        serve, functions, _ = _trace(model, ragged, given_names, jit_compile)
    outputs = functions["serving_default"].structured_outputs
    if halves := sorted(name for name, x in outputs.items() if x.dtype in HALVES):
        warnings.warn(
            f"The outputs {halves} are in half precision, which TensorFlow Serving can't write in "
            'a REST response. To serve them there, end the model with `Identity(dtype="float32")`.',
            stacklevel=2,
        )
    # Tracking the model itself would make TensorFlow trace it again, on dense tensors.
    root = _Root()
    root.serve = serve
    root.variables = list(functions["serving_default"].variables)
    root.trainable_variables = [variable.value for variable in model.trainable_variables]
    root.tables = _resources(model)
    save(root, functions, path)


def _trace(model: keras.Model, specs: Any, names: Any, jit_compile: bool) -> tuple[Any, Any, Any]:
    """The function `serve`, the signatures, and the layers that got dense rows with no mask."""

    @tf.function(input_signature=[specs], autograph=False)
    def serve(inputs: Any) -> Any:
        with exporting(jit_compile):  # here too, in case saving traces it again
            return model(inputs, training=False)

    names = names or [getattr(spec, "name", None) for spec in tf.nest.flatten(specs)]
    try:
        with exporting(jit_compile), unmasked_layers() as unmasked:
            return serve, signatures(serve, specs, names, fills(model, specs)), unmasked
    except Exception as error:
        error.add_note(f"The model was traced on {specs}. To change that, pass `input_signature`.")
        raise


def _resources(model: keras.Model) -> list[Any]:
    """The model's lookup tables, which a SavedModel must hold beside the variables."""
    resource = tf.saved_model.experimental.TrackableResource
    return [x for x in tf.train.TrackableView(model).descendants() if isinstance(x, resource)]
