"""Copying a model so that it computes what the original does, or refusing to."""

from typing import Any

import keras

from tfops._keras.quirks.attributes import copy_attributes, reads_weights
from tfops._keras.quirks.copying import (
    copy_state,
    in_place_of,
    is_graph,
    own_methods,
    paired_weights,
    rebuild,
)
from tfops._keras.quirks.sublayers import held_by, own_weights, walk
from tfops._keras.spectral.targets import Normalising


def copy_model(model: keras.Model, fold: bool) -> keras.Model:
    """A copy with equal weights. With `fold`, plain layers stand in for each `SpectralNorm`."""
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
    pairs = []
    seen: set[int] = set()

    def clone(layer: keras.Layer) -> keras.Layer:
        if not layer.variables:  # lookup tables and Lambdas don't survive their configs
            if any(reads_weights(x) for _, x in walk(layer)):
                raise _unfaithful(layer, "the original's weights, which it reads from elsewhere")
            return layer
        if not seen.isdisjoint(map(id, layer.weights)):
            raise ValueError(
                "`model` must share whole layers: wrap a layer once, and share the wrapper. "
                f"Received: `{layer.name}`, which holds weights of another layer"
            )
        seen.update(map(id, layer.weights))
        pairs.append((layer, _from_config(layer, fold)))
        return pairs[-1][1]

    result = rebuild(model, clone, {})
    for layer, copy in pairs:
        _transfer(layer, copy, fold)
    return result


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
