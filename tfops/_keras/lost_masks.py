"""Noticing that padded steps have come with no mask, though a layer before them made one.

Only a Functional or Sequential model shows which layers come before another.
"""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from tfops._keras.quirks.callers import running_models

ATTENTION = (
    keras.layers.Attention,
    keras.layers.MultiHeadAttention,
    keras.layers.GroupQueryAttention,
)


def makes_mask(layer: Any) -> bool:
    marked = getattr(layer, "mask_zero", False) or getattr(layer, "_makes_mask", False)
    return marked or isinstance(layer, keras.layers.Masking)


def warn_if_mask_was_lost(layer: keras.Layer) -> None:
    """Call this when `layer` is running on padded steps with no mask."""
    if source := next(filter(makes_mask, _before(layer)), None):
        warnings.warn(
            f"`{layer.name}` got padded steps with no mask, so it takes the padding for real "
            f"steps. `{source.name}` made a mask, which a layer or an operator in between has "
            f"dropped. Put `tfops.layers.ToRagged()` straight after `{source.name}`.",
            stacklevel=2,
        )


def _before(layer: keras.Layer) -> Iterator[Any]:
    """The operations that the steps of `layer` have come through, nearest first."""
    feeds: dict[int, list[Any]] = {}
    for model in reversed(running_models()):  # a Sequential's own order beats its inner graph
        feeds = {**_feeds(model), **feeds}
    pending, seen = list(feeds.get(id(layer), [])), set()
    for operation in pending:
        if id(operation) not in seen and _keeps_steps(operation):
            seen.add(id(operation))
            yield operation
            pending += feeds.get(id(operation), [])


def _feeds(model: keras.Model) -> dict[int, list[Any]]:
    """For each operation, those whose steps it takes. A shared layer counts by its first call."""
    if isinstance(model, keras.Sequential):
        return {id(after): [before] for before, after in itertools.pairwise(model.layers)}
    operations = getattr(model, "operations", [])
    makers = {id(y): x for x in operations for y in keras.tree.flatten(x.output)}
    feeds = {}
    for operation in operations:
        inputs = keras.tree.flatten(operation.input)
        inputs = inputs[:1] if isinstance(operation, ATTENTION) else inputs  # the query's steps
        feeds[id(operation)] = [makers[id(x)] for x in inputs if id(x) in makers]
    return feeds


def _keeps_steps(operation: Any) -> bool:
    """False after pooling, where a mask has done its work."""
    outputs = keras.tree.flatten(getattr(operation, "output", []))
    pooled = outputs and len(outputs[0].shape) < 3 and not makes_mask(operation)
    return not (pooled or getattr(operation, "_uses_up_mask", False))
