"""Running a layer or an operator of the original on each step, or a pool on each row."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfops._keras.shapes import is_tensor
from tfops._remove_padding.port import Port, Use, dtype_for, refuse
from tfops.layers import PerStep, SequenceExpand, SequencePool

FIXED_LENGTH = (
    "It joins the steps with a tensor of a fixed length. For an input, name it in `inputs`. For "
    "positions, use `tfops.layers.SequencePositions` and an `Embedding`."
)


def on_features(axis: Any, rank: int) -> bool:
    """Whether `axis`, which may be several, leaves the rows and the steps alone."""
    return all(x is not None and x % rank > 1 for x in keras.tree.flatten(axis))


def directly(use: Use, port: Port, inner: Callable[[], keras.Layer]) -> Any:
    """For a layer that takes the steps of all rows as one batch, as it is."""
    layer = use.operation
    wrapper = port.once(id(layer), lambda: PerStep(inner(), **port.like(layer)))
    given = [_at_each_step(x, use, port) for x in use.tensors if x is not use.kwargs.get("mask")]
    return wrapper(given if keras.tree.is_nested(_first(use)) else given[0], **use.options)


def _first(use: Use) -> Any:
    return use.args[0] if use.args else next(iter(use.kwargs.values()))


def as_rows_of_one_step(use: Use, port: Port) -> Any:
    """Run the operation on rows of one step each, so that its axes and weights stay as they are."""
    operation, mask = use.operation, use.kwargs.get("mask")
    tensors = list({id(x): x for x in use.tensors if x is not mask}.values())
    given, rank = [_at_each_step(x, use, port) for x in tensors], _rank(use)
    for x in keras.tree.flatten((use.args, use.kwargs)):
        constant = is_tensor(x) and not isinstance(x, keras.KerasTensor)
        if isinstance(x, keras.Variable):
            refuse(operation, "It reads a weight from outside any layer. Put both in a layer.")
        matrix = constant and type(operation).__name__ == "Matmul" and len(x.shape) == 2
        if constant and not matrix and np.prod(x.shape[: max(len(x.shape) - rank + 2, 0)]) > 1:
            refuse(operation, FIXED_LENGTH)

    def make(place: int) -> PerStep:
        inputs = [keras.Input(x.shape[2:], dtype=x.dtype) for x in given]
        rows = {id(x): keras.ops.expand_dims(y, 1) for x, y in zip(tensors, inputs, strict=True)}
        arguments = (use.args, {k: x for k, x in use.kwargs.items() if k != "mask"})
        args, kwargs = keras.tree.map_structure(lambda x: rows.get(id(x), x), arguments)
        copy = port.wrapped(operation) if is_layer else port.copy(operation)
        y = keras.tree.flatten(copy(*args, **kwargs))[place]
        if y.shape[1:2] != (1,) or None in y.shape[2:]:
            refuse(operation, f"It must keep each step apart, but one step gives shape {y.shape}.")
        start = inputs if len(inputs) > 1 else inputs[0]
        model = keras.Model(start, keras.ops.squeeze(y, 1), name=type(operation).__name__)
        return PerStep(model, **port.like(operation))

    is_layer, outputs = isinstance(operation, keras.Layer), range(len(use.old_outputs))
    port.must_agree(operation, changed=True)
    if is_layer and operation.weights and len(outputs) > 1:
        refuse(operation, "A layer with weights that runs on each step must have one output.")
    kinds = [(x.shape[2:], x.dtype) for x in given]
    others = [id(x) in map(id, tensors) or repr(x) for x in keras.tree.flatten(use[1:3])]
    wrappers = [
        port.once((id(operation), i, *kinds, *others), functools.partial(make, i)) for i in outputs
    ]
    masks = {} if mask is None else {"mask": mask}
    return [wrapper(given if len(given) > 1 else given[0], **masks) for wrapper in wrappers]


def _rank(use: Use) -> int:
    return max(len(x.shape) for x in use.tensors if id(x) in use.ragged)


def _at_each_step(x: Any, use: Use, port: Port) -> Any:
    """`x` if it has steps. If it has one value for each row, that value at each step."""
    operation, rank = use.operation, _rank(use)
    if id(x) in use.ragged:
        if len(x.shape) < rank and not isinstance(operation, keras.Layer):
            refuse(operation, "Its arguments must have as many axes as each other.")
        return x
    like = next(y for y in use.tensors if id(y) in use.ragged)
    if id(x) in port.repeats:
        x = port.repeats[id(x)]
    elif len(x.shape) == rank and x.shape[1] == 1:
        x = keras.layers.Reshape(x.shape[2:], name=port.name(operation, "row"), dtype=dtype_for(x))(
            x
        )
    elif len(x.shape) != rank - 1 or not isinstance(operation, keras.Layer):
        refuse(operation, FIXED_LENGTH)
    return SequenceExpand(name=port.name(operation, "expand"), dtype=dtype_for(x))([x, like])


def pooled(use: Use, port: Port, pool_type: str, keepdims: bool) -> Any:
    operation, x = use.operation, use.x
    if not keras.backend.is_float_dtype(x.dtype):
        refuse(operation, f"Only floats can be pooled over steps, and it gets {x.dtype}.")
    if len(x.shape) == 2:  # a pool needs an axis of features
        x = PerStep(keras.layers.Reshape((1,), dtype=x.dtype), name=port.name(operation, "axis"))(x)
    reshapes = keepdims != (len(use.x.shape) == 2)
    role = "pool" if reshapes else ""
    pool = port.once(id(operation), lambda: SequencePool(pool_type, **port.like(operation, role)))
    y = pool(x, **use.options)
    if not reshapes:
        return y
    shape = use.old_outputs[0].shape[1:]
    return keras.layers.Reshape(shape, **port.like(operation) | {"dtype": y.dtype})(y)
