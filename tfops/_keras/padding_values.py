"""What a model expects its dense inputs to be padded with."""

from collections.abc import Callable
from typing import Any

import keras

from tfops._keras.private import Call, replay
from tfops._keras.sources import step_arguments, unwrapped_to_ours
from tfops._keras.sublayers import is_graph, walk

# Their second input holds indices, in which -1 stands for nothing.
_INDEXED = ("SequenceGather", "SequenceNest")


def padding_values(model: keras.Layer, inputs: list[Any]) -> list[Any]:
    """A value for each of `model.inputs`, or without a graph for each of the flat `inputs`."""
    values: list[Any] = ["" if x.dtype == "string" else 0 for x in inputs]
    if is_graph(model) and len(model.inputs) == len(inputs):
        values = ["" if x.dtype == "string" else 0 for x in model.inputs]
    else:
        masking = [x for _, x in walk(model) if isinstance(x, keras.layers.Masking)]
        return [masking[0].mask_value] if masking and len(inputs) == 1 else values

    def step(call: Call, input_of: Callable[[Any], int | None]) -> list[None]:
        layer, given = unwrapped_to_ours(call.operation), step_arguments(call.args, call.kwargs)
        value = getattr(layer, "mask_value", getattr(layer, "mask_token", None))
        if hasattr(layer, "_node_mask") or type(layer).__name__ in _INDEXED:
            given, value = given[1:], (-1 if len(given[1].shape) == 2 else 0)
        if value is not None and given and (index := input_of(given[0])) is not None:
            values[index] = value
        return [None] * len(call.outputs)

    indices: list[int | None] = list(range(len(inputs)))
    replay(model, indices, step)
    return values
