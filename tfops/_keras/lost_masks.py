"""Refusing dense steps whose padding can no longer be told from the real ones."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfops._keras.private import arguments_of, mask_of, only_finds_shapes, outermost
from tfops._keras.sources import Source, source_in_trace, sources_in_model, spoilt_in_trace
from tfops._keras.stored import refuse
from tfops._keras.sublayers import is_plain_graph, sublayers

Sources = dict[tuple[int, int], Source | None]


# What is known of the layers in each model that has been called.
_IN_MODELS: weakref.WeakKeyDictionary[keras.Layer, Sources] = weakref.WeakKeyDictionary()
# What the trace that built a layer has found, for the eager call that follows it.
_FROM_BUILDING: weakref.WeakKeyDictionary[keras.Layer, Sources] = weakref.WeakKeyDictionary()
# The sources of the model in progress, or None where rows are known to have no padding.
_CURRENT: contextvars.ContextVar[Sources | None] = contextvars.ContextVar("tfops_sources")


@contextlib.contextmanager
def _using(sources: Sources | None) -> Iterator[None]:
    token = _CURRENT.set(sources)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def without_padding() -> contextlib.AbstractContextManager[None]:
    """A context in which every step is real, so that a lost mask does no harm."""
    return _using(None)


def in_its_model(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """The context for a call of `layer` on dense tensors."""
    if _CURRENT.get({}) is None:
        return contextlib.nullcontext()
    model = outermost(layer)
    if model is layer:
        return _using({})
    if not only_finds_shapes():
        _known_of(model).update(_FROM_BUILDING.pop(layer, {}))
    return _using(_known_of(model))


def check_predictions(scorer: Any, y_pred: tf.Tensor) -> None:
    """`check_mask` for a loss or a metric, which may be scoring an output of a model."""
    given, source = arguments_of("compute_loss", "compute_metrics"), None
    for position, y in enumerate(keras.tree.flatten(given.get("y_pred"))):
        if y is y_pred:
            source = _known_of(given["self"]).get((id(given["self"]), position))
    with _using({(id(scorer), 0): source}):
        check_mask(scorer, 0, y_pred, mask_of(y_pred))


def _known_of(model: keras.Layer) -> Sources:
    if model not in _IN_MODELS:
        _IN_MODELS[model] = _read(model)
    return _IN_MODELS[model]


def _read(layer: keras.Layer) -> Sources:
    if is_plain_graph(layer):
        found = sources_in_model(layer)
        others = [x for x in layer.layers if not is_plain_graph(x)]
    else:
        found, others = {}, sublayers(layer)
    return {key: source for x in others for key, source in _read(x).items()} | found


def lost_source(layer: Any, position: int, x: Any, mask: Any) -> Source | None:
    """If padding in the argument `x` of `layer` would count as steps: what knew of that padding."""
    known = _CURRENT.get({})
    if known is None or not isinstance(x, tf.Tensor):
        return None
    source = known.get((id(layer), position))
    if mask is None:
        return source or source_in_trace(x)
    if source and source.spoilt:
        return source
    return spoilt_in_trace(mask) if mask is mask_of(x) else None


def check_mask(layer: Any, position: int, x: Any, mask: Any) -> None:
    if not (source := lost_source(layer, position, x, mask)):
        return
    if only_finds_shapes():
        _FROM_BUILDING.setdefault(layer, {})[id(layer), position] = source
    else:
        refuse(layer, _message(layer.name, source, x, mask))


def _message(name: str, source: Source, x: tf.Tensor, mask: Any) -> str:
    if source.ragged and mask is None:
        return (
            f"The input of `{name}` must be ragged, as it is in {source.name}, or have a mask; "
            "otherwise padding counts as steps. Call the model on a `tf.RaggedTensor`, and export "
            "it with `tfops.export_saved_model`. Keras's `Reshape` makes ragged rows dense: use "
            f"`RaggedReshape`. Received: dense shape {x.shape} with no mask"
        )
    fault = "with no mask"
    if mask is not None:
        fault = "whose mask a `Concatenate` has filled with ones, since one of its inputs had none"
    return (
        f"The input of `{name}` must keep the mask of {source.name}; otherwise padding counts as "
        "steps. Operators such as `x + y`, and many of Keras's layers, lose a mask. Put "
        "`tfops.layers.ToRagged()` straight after the layer that makes it, or pass `mask=`, "
        "which is all True if no step is padding. Put a recurrent layer inside "
        f"`tfops.layers.OnPadded`. Received: shape {x.shape} {fault}"
    )
