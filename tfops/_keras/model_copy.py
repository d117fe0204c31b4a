"""Copying a model so that it computes what the original does, or refusing to."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfops._keras.private import is_plain_dict, own_attributes
from tfops._keras.spectral import Normalising
from tfops._keras.sublayers import held_by, is_graph, is_plain_graph, own_methods, own_weights, walk

Convert = Callable[[keras.Layer], keras.Layer]
# What a layer can own, so that a copy must have its own.
_STATE = (
    *(keras.Operation, keras.Variable, keras.KerasTensor, keras.Metric, keras.Optimizer),
    *(tf.Variable, tf.saved_model.experimental.TrackableResource),
    tf.types.experimental.PolymorphicFunction,
)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def copy_model(model: keras.Model, fold: bool) -> keras.Model:
    """A copy with equal weights. With `fold`, plain layers stand in for each `SpectralNorm`."""
    copier = Copier(fold)
    result = rebuild(check_graph(model), copier, {})
    copier.transfer()
    return result


def check_graph(model: Any) -> keras.Model:
    if not is_graph(model):
        raise ValueError(
            "`model` must be a built Functional or Sequential model; in a subclassed one, wrap the "
            f"layers yourself. Received: {model!r}"
        )
    if methods := own_methods(model):
        raise ValueError(
            "`model` must not replace Keras's methods, which a copy would lose; pass the plain "
            f"model of its layers. Received: a {type(model).__name__} with its own {methods}"
        )
    return model


class Copier:
    """Copies the layers of one model. Call `transfer` once the copies are built."""

    def __init__(self, fold: bool = False) -> None:
        self._fold = fold
        self._pairs: list[tuple[keras.Layer, keras.Layer]] = []
        self._seen: set[int] = set()

    def __call__(self, layer: keras.Layer) -> keras.Layer:
        if not layer.variables:  # lookup tables and Lambdas don't survive their configs
            if any(reads_weights(x) for _, x in walk(layer)):
                raise _unfaithful(layer, "the original's weights, which it reads from elsewhere")
            return layer
        self.claim(layer)
        self._pairs.append((layer, _from_config(layer, self._fold)))
        return self._pairs[-1][1]

    def claim(self, layer: keras.Layer) -> None:
        """Refuse a layer whose weights have been copied as part of another."""
        if not self._seen.isdisjoint(map(id, layer.weights)):
            raise ValueError(
                "`model` must share whole layers: wrap a layer once, and share the wrapper. "
                f"Received: `{layer.name}`, which holds weights of another layer"
            )
        self._seen.update(map(id, layer.weights))

    def transfer(self) -> None:
        while self._pairs:
            _transfer(*self._pairs.pop(0), self._fold)


def _from_config(layer: keras.Layer, fold: bool) -> keras.Layer:
    config = keras.saving.serialize_keras_object(layer)
    # The config comes from a live layer, not from a file, so a Lambda in it is safe to load.
    copy = keras.saving.deserialize_keras_object(
        _unwrapped(config) if fold else config, _custom_objects(layer), safe_mode=False
    )
    if fold and any(isinstance(x, Normalising) for _, x in walk(copy)):
        raise ValueError(
            "`model` must hold each SpectralNorm as a layer, or in the config of one. "
            f"Received: the {type(layer).__name__} `{layer.name}`, which makes its own"
        )
    return copy


def _custom_objects(layer: keras.Layer) -> dict[str, Any]:
    """The classes and functions in `layer`, which may not be registered."""
    found = [x for _, y in walk(layer) for x in (*held_by(y), type(y)) if callable(x)]
    return {x.__name__: x for x in found if hasattr(x, "__name__")}


def _unwrapped(config: Any) -> Any:
    """`config` with each SpectralNorm replaced by its layer, under the wrapper's name."""
    if isinstance(config, dict):
        config = {key: _unwrapped(value) for key, value in config.items()}
        if config.get("registered_name") != "tfops>SpectralNorm":
            return config
        return in_place_of(config, config["config"]["layer"])
    return type(config)(map(_unwrapped, config)) if type(config) in (list, tuple) else config


def _transfer(source: keras.Layer, target: keras.Layer, fold: bool) -> None:
    layers, copies = ([layer for _, layer in walk(x)] for x in (source, target))
    wrappers = [layer for layer in layers if fold and isinstance(layer, Normalising)]
    kept = [layer for layer in layers if layer not in wrappers]
    if list(map(_outline, kept)) != list(map(_outline, copies)):
        raise _unfaithful(source, "other sublayers or weights")
    pairs = list(zip(kept, copies, strict=True))
    weights = [x for pair in pairs for x in paired_weights(*pair)]
    twins = {id(old): new for old, new in pairs + weights}
    for wrapper in reversed(wrappers):
        twins[id(wrapper)] = twins[id(wrapper.layer)]
    folded = {id(variable): x for wrapper in wrappers for variable, x in wrapper._assignments()}
    for layer, copy in pairs:
        copy_state(layer, copy, folded)
        if unlike := copy_attributes(layer, copy, twins):
            raise _unfaithful(layer, f"other values of {unlike}")


def _outline(layer: keras.Layer) -> tuple[type, list[Any]]:
    kind = keras.Model if is_graph(layer) and not own_methods(layer) else type(layer)
    return kind, sorted(tuple(weight.shape) for weight in own_weights(layer))


def _unfaithful(layer: keras.Layer, difference: str) -> ValueError:
    return ValueError(
        "Each layer of `model` must be one that `from_config(get_config())` makes again, since it "
        f"is copied in that way. Received: the {type(layer).__name__} `{layer.name}`, whose copy "
        f"has {difference}"
    )


# Copying a model's graph and a layer's state, where `clone_model` and `set_weights` lose some.


def rebuild(model: keras.Model, convert: Convert, done: dict[int, Any]) -> keras.Model:
    """The graph of `model`, and of the models in it, over converted layers."""

    def visit(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # an op such as `x + y`
            return type(layer).from_config(layer.get_config())
        if id(layer) not in done:
            plain = is_plain_graph(layer)
            done[id(layer)] = rebuild(layer, convert, done) if plain else convert(layer)
        return done[id(layer)]

    def new_input(x: keras.KerasTensor) -> keras.KerasTensor:  # `clone_model` forgets `ragged`
        options = {"dtype": x.dtype, "sparse": x.sparse, "ragged": x.ragged, "name": x.name}
        return keras.Input(batch_shape=x.shape, **options)

    if isinstance(model, keras.Sequential):
        layers = [new_input(model.inputs[0]), *map(visit, model.layers)]
        return keras.Sequential(layers, name=model.name, trainable=model.trainable)
    # A bare model of the same graph, so that `clone_model` has nothing to compile.
    graph = keras.Model(model.input, model.output, name=model.name)
    inputs = keras.tree.map_structure(new_input, model.input)
    return keras.models.clone_model(graph, input_tensors=inputs, clone_function=visit)


def in_place_of(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The serialized layer `new`, with the name of `old` and its place in any model's graph."""
    place: dict[str, Any] = {key: old[key] for key in ("name", "inbound_nodes") if key in old}
    return {**new, **place, "config": {**new["config"], "name": old["config"]["name"]}}


def paired_weights(layer: keras.Layer, copy: keras.Layer) -> list[tuple[Any, Any]]:
    """By name, since freezing a weight, as LoRA does, can change the order."""
    return list(zip(*(sorted(own_weights(x), key=_stem) for x in (layer, copy)), strict=True))


def copy_state(layer: keras.Layer, copy: keras.Layer, replaced: dict[int, Any]) -> None:
    """Copy what `layer` itself holds. `replaced` has other values for some weights, by their id."""
    for weight, copied in paired_weights(layer, copy):
        copied.assign(replaced.get(id(weight), weight))
        copied.trainable = weight.trainable
    if isinstance(copy, keras.layers.Normalization):
        copy.finalize_state()  # it computes with copies of its weights
    if hasattr(layer, "set_vocabulary") and layer.vocabulary_size() != copy.vocabulary_size():
        copy.set_vocabulary(layer.get_vocabulary())


def _stem(weight: keras.Variable) -> str:
    """The name without the counter that Keras gives unnamed weights."""
    return weight.name.rstrip("0123456789").rstrip("_")


# Giving a copy that was made from a config the attributes that the config left out.
#
# A config names a function, so two closures from one factory look alike. And it may hold the
# arguments of `__init__`, whatever has been set since.


def copy_attributes(layer: keras.Layer, copy: keras.Layer, twins: dict[int, Any]) -> list[str]:
    """Share each value that holds no state. Returns the names of the others that differ.

    `twins` has the copy of each layer and weight, by the id of the original.
    """
    if is_plain_graph(layer):
        return []
    theirs, unlike = vars(copy), []
    for name, value in own_attributes(layer).items():
        if value is theirs.get(name, ...):
            continue
        if not any(isinstance(x, _STATE) or tf.is_symbolic_tensor(x) for x in _reached(value)):
            setattr(copy, name, _with_new_containers(value))
        elif not _alike(value, theirs.get(name), twins):
            unlike.append(name)
    return unlike


def reads_weights(layer: keras.Layer) -> bool:
    """Whether a layer with no weights reaches some, as a Lambda may through its closure."""
    return any(
        isinstance(x, keras.Variable) or (isinstance(x, keras.Layer) and x.weights)
        for x in _reached(own_attributes(layer))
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
    if is_plain_dict(value):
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
