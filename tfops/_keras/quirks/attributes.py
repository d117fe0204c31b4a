"""Giving a copy that was made from a config the attributes that the config left out.

A config names a function, so two closures from one factory look alike. And it may hold the
arguments of `__init__`, whatever has been set since.
"""

import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfops._keras.quirks.copying import is_plain_graph

# What a layer can own, so that a copy must have its own.
_STATE = (
    *(keras.Operation, keras.Variable, keras.KerasTensor, keras.Metric, keras.Optimizer),
    *(tf.Variable, tf.saved_model.experimental.TrackableResource),
    tf.types.experimental.PolymorphicFunction,
)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# Those of Keras's own attributes that decide what a layer computes.
_SETTINGS = {"_trainable", "_dtype_policy", "_supports_masking", "autocast", "activity_regularizer"}
# What `build`, `compile` and `fit` add.
_ADDED = {
    "optimizer",
    "history",
    "loss_weights",
    "_compile_config",
    "_compile_loss",
    "_parent_path",
}


@functools.cache
def _bookkeeping(is_model: bool) -> set[str]:
    bare = keras.Model(name="bare") if is_model else keras.Layer(name="bare")
    return (set(vars(bare)) | _ADDED) - _SETTINGS


def copy_attributes(layer: keras.Layer, copy: keras.Layer, twins: dict[int, Any]) -> list[str]:
    """Share each value that holds no state. Returns the names of the others that differ.

    `twins` has the copy of each layer and weight, by the id of the original.
    """
    if is_plain_graph(layer):
        return []
    skipped, theirs, unlike = _bookkeeping(isinstance(layer, keras.Model)), vars(copy), []
    for name, value in vars(layer).items():
        if name in skipped or name.startswith("_self_") or value is theirs.get(name, ...):
            continue
        if not any(isinstance(x, _STATE) or tf.is_symbolic_tensor(x) for x in _reached(value)):
            setattr(copy, name, _with_new_containers(value))
        elif not _alike(value, theirs.get(name), twins):
            unlike.append(name)
    return unlike


def reads_weights(layer: keras.Layer) -> bool:
    """Whether a layer with no weights reaches some, as a Lambda may through its closure."""
    skipped = _bookkeeping(isinstance(layer, keras.Model))
    values = [x for name, x in vars(layer).items() if name not in skipped and name[:6] != "_self_"]
    return any(
        isinstance(x, keras.Variable) or (isinstance(x, keras.Layer) and x.weights)
        for x in _reached(values)
    )


def _reached(value: Any) -> Iterator[Any]:
    """`value`, and what it holds or closes over."""
    found, seen = [value], {id(value)}
    for x in found:
        yield x
        fresh = {id(part): part for part in _parts(x) if id(part) not in seen}
        seen.update(fresh)
        found += fresh.values()


def _parts(x: Any) -> list[Any]:
    if isinstance(x, Mapping):
        return list(x.values())
    if isinstance(x, list | tuple | set | frozenset):
        return list(x)
    if isinstance(x, types.FunctionType):
        cells = [cell for cell in x.__closure__ or () if cell != types.CellType()]
        named = (x.__globals__.get(name) for name in x.__code__.co_names)
        state = [value for value in named if isinstance(value, keras.Layer | keras.Variable)]
        return [x.__defaults__, x.__kwdefaults__, *(cell.cell_contents for cell in cells), *state]
    if isinstance(x, types.MethodType):
        return [x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    opaque = isinstance(x, (type, types.ModuleType, tf.Tensor, *_STATE))
    return [] if opaque else list(getattr(x, "__dict__", {}).values())


def _with_new_containers(value: Any) -> Any:
    """A list or dict of a layer reports what is put in it to that layer."""
    if isinstance(value, list):
        return list(map(_with_new_containers, value))
    if isinstance(value, dict) and type(value).__name__ in ("dict", "TrackedDict", "_DictWrapper"):
        return {key: _with_new_containers(x) for key, x in value.items()}
    return set(value) if isinstance(value, set) else value


def _alike(value: Any, copied: Any, twins: dict[int, Any]) -> bool:
    """For a value that holds state: whether `copied` holds the twins, in the same way."""
    if id(value) in twins:
        return copied is twins[id(value)]
    if tf.is_symbolic_tensor(value):  # left over from a trace
        return True
    if isinstance(value, (Mapping, list, tuple, *_FUNCTIONS)):
        old, new = _parts(value), _parts(copied)
        return (
            getattr(value, "__code__", None) == getattr(copied, "__code__", None)
            and len(old) == len(new)
            and all(_alike(*pair, twins) for pair in zip(old, new, strict=True))
        )
    if isinstance(value, int | float | str | bytes):
        return value == copied
    return type(value) is type(copied)
