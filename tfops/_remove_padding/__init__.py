"""Copying a padded Keras model as one that takes ragged rows."""

import warnings
from collections.abc import Collection
from typing import Any

import keras

from tfops._keras.base import check_backend
from tfops._keras.model_copy import check_graph
from tfops._keras.sublayers import named_layers
from tfops._remove_padding.graph import converted
from tfops._remove_padding.port import Port
from tfops._remove_padding.survey import Survey


def remove_padding(
    model: keras.Model,
    *,
    inputs: Collection[str] | None = None,
    per_step: Collection[str | type] = (),
) -> keras.Model:
    """Copy a padded Keras model as one that takes ragged rows, and needs no padding.

    For each row, the copy gives what the original's layers give on that row alone. It has its own
    weights, with the values of the original's, and is not compiled. Layers keep their names, dtype
    policies, regularizers and frozen weights. Lookup layers and layers of your own with no weights
    are shared with the original.

    A trained model may have learned to rely on its padding. So a warning names the original's
    layers that read it: compare the two models, and fine-tune the copy if it does worse.

    Args:
        model: A built Functional or Sequential model, with its steps on axis 1.
        inputs: The names of the inputs that become ragged. By default, those of any length, and
            those whose axis 1 reaches an embedding or a layer over steps.
        per_step: The names and classes of your own layers that treat each step alone. Any other
            layer of your own that gets steps is refused.

    Returns:
        A Functional model, or a Sequential one if the original is and its copy is still a chain.
        Outputs that have steps are ragged.

    >>> padded = keras.Sequential([keras.Input((50,), dtype="int32")])
    >>> padded.add(keras.layers.Embedding(10, 8, mask_zero=True))
    >>> padded.add(keras.layers.GlobalAveragePooling1D())
    >>> tfops.remove_padding(padded)(tf.ragged.constant([[4, 1, 7], [3]])).shape
    TensorShape([2, 8])
    """
    check_backend(check_graph(model))
    survey = Survey(model)
    port = Port(model, survey, set(map(id, named_layers(model, "per_step", per_step))))
    result, have_steps = converted(model, _ragged_inputs(model, survey, inputs), port)
    if not port.met_steps:
        raise ValueError(
            "`model` must have a sequence on axis 1 of an input, which reaches an embedding or a "
            "layer over steps; or else name it in `inputs`. Received: inputs of shapes "
            f"{ {x.name: x.shape for x in model.inputs} }"
        )
    if len(port.droppers) == 1 and not (port.readers or port.counts_places or any(have_steps)):
        port.droppers[0].strict = False  # every layer would have skipped a masked step
    if port.readers:
        warnings.warn(
            f"In `{model.name}`, these layers read padding: {', '.join(port.readers.values())}. "
            "The copy has none, so it gives other results than the original does on padded "
            "batches. If the original is trained, compare the two on held-out data, and fine-tune "
            "the copy if it does worse.",
            stacklevel=2,
        )
    return result


def _ragged_inputs(model: keras.Model, survey: Survey, inputs: Any) -> list[bool]:
    if inputs is None:
        return [x.ragged or i in survey.sequences for i, x in enumerate(model.inputs)]
    names = list(inputs) if isinstance(inputs, list | tuple | set | frozenset) else [inputs]
    if not all(isinstance(x, str) for x in names):
        raise TypeError(f"`inputs` must hold the names of inputs. Received: inputs={inputs!r}")
    known = [x.name for x in model.inputs if len(x.shape) > 1]
    if not names or not set(names) <= set(known):
        raise ValueError(
            f"`inputs` must name one or more of the inputs that have an axis 1, which are {known}. "
            f"Received: inputs={inputs!r}"
        )
    return [x.ragged or x.name in names for x in model.inputs]
