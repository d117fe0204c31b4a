"""Noticing that padded steps have come with no mask, though a layer before them made one.

Only a Functional or Sequential model shows which layers come before another.
"""

from collections.abc import Iterator
from typing import Any

import keras

from tfops._core.warn import warn
from tfops._keras.quirks.callers import running_models
from tfops._keras.quirks.copying import first_call
from tfops._keras.wrapper import unwrapped

ATTENTION = (
    keras.layers.Attention,
    keras.layers.MultiHeadAttention,
    keras.layers.GroupQueryAttention,
)


def makes_mask(layer: Any) -> bool:
    layer = unwrapped(layer)
    marked = getattr(layer, "mask_zero", False) or getattr(layer, "_makes_mask", False)
    return marked or isinstance(layer, keras.layers.Masking)


def warn_if_mask_was_lost(layer: keras.Layer) -> None:
    """Call this when `layer` is running on padded steps with no mask."""
    if source := next(filter(makes_mask, _before(layer)), None):
        warn(
            f"`{layer.name}` got padded steps with no mask, so it takes the padding for real "
            f"steps. `{source.name}` made a mask, which a layer or an operator in between has "
            f"dropped. Put `tfops.layers.ToRagged()` straight after `{source.name}`."
        )


def _before(layer: keras.Layer) -> Iterator[Any]:
    """The operations that the steps of `layer` have come through, nearest first."""
    feeds: dict[int, list[Any]] = {}
    for model in reversed(running_models()):  # an outer model knows what feeds an inner one
        feeds = {**_feeds(model, []), **feeds}
    pending, seen = list(feeds.get(id(layer), [])), set()
    for operation in pending:
        if id(operation) not in seen and _keeps_steps(operation):
            seen.add(id(operation))
            yield operation
            pending += feeds.get(id(operation), [])


def _feeds(model: keras.Model, outside: list[Any]) -> dict[int, list[Any]]:
    """For each operation, those whose steps it takes. A shared layer counts by its first call.

    The search continues into an inner model that has one input or output. Such a model is treated
    as taking the steps of its last operation.
    """
    if isinstance(model, keras.Sequential):
        operations = model.layers
        feeds = {id(x): operations[i - 1 : i] or outside for i, x in enumerate(operations)}
        feeds[id(model)] = operations[-1:]
    elif operations := getattr(model, "operations", []):
        calls = [(x, *first_call(x)) for x in operations]
        makers = {id(y): x for x, _, outputs in calls for y in outputs}
        last = makers.get(id(model.outputs[0])) if len(model.outputs) == 1 else None
        feeds = {id(model): [] if last is None else [last]}
        for operation, inputs, _ in calls:
            if isinstance(unwrapped(operation), ATTENTION):
                inputs = inputs[:1]  # the query's steps
            feeds[id(operation)] = [makers[id(x)] for x in inputs if id(x) in makers]
            if isinstance(operation, keras.layers.InputLayer) and len(model.inputs) == 1:
                feeds[id(operation)] = outside
    else:
        return {}
    for outer in operations:
        inner = unwrapped(outer)
        feeds[id(inner)] = feeds[id(outer)]
        if isinstance(inner, keras.Model):
            feeds |= _feeds(inner, feeds[id(inner)])
            feeds[id(outer)] = feeds[id(inner)]
    return feeds


def _keeps_steps(operation: Any) -> bool:
    """False after pooling, where a mask has done its work."""
    outputs = keras.tree.flatten(getattr(operation, "output", []))
    pooled = outputs and len(outputs[0].shape) < 3
    return makes_mask(operation) or not (pooled or getattr(operation, "_uses_up_mask", False))
