"""Copying a model with spectral normalisation added or folded away."""

from typing import Any

import keras

from tfops._keras.quirks.copying import copy_state, in_place_of, is_graph, rebuild
from tfops._keras.quirks.sublayers import walk
from tfops._keras.spectral.targets import find_targets
from tfops.layers import SpectralNorm


def add_spectral_norm(model: keras.Model, **options: Any) -> keras.Model:
    """Copy a model, wrapping every layer that has a kernel or an embedding table in `SpectralNorm`.

    Nested models are converted too, shared layers stay shared, and layers keep their names. The
    copy has its own weights, with the values of the original's, and is not compiled. Layers with
    no state to train, such as lookups, are shared with the original.

    Args:
        model: A built Functional or Sequential model.
        **options: Arguments of `SpectralNorm`. With `weight_names`, each layer is wrapped for those
            of them that it has.

    Returns:
        A model with the same input and output shapes.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), keras.layers.ReLU()])
    >>> [type(layer).__name__ for layer in tfops.add_spectral_norm(model).layers]
    ['SpectralNorm', 'ReLU']
    """
    # Check the options even if no layer turns out to need them.
    names = SpectralNorm(keras.layers.Identity(name="check"), name="check", **options).weight_names
    unused = set(names or ())

    def wrap(layer: keras.Layer) -> keras.Layer:
        targets = find_targets(layer, names)
        if not targets:
            return layer
        own = [name for name in names or () if any(x.answers_to(name) for x in targets)]
        unused.difference_update(own)
        settings = {**options, "weight_names": own or None, "trainable": layer.trainable}
        return SpectralNorm(layer, name=layer.name, **settings)

    # Copy first, so that each wrapper warms up on the real weights.
    result = rebuild(_copy(model, fold=False), wrap, {})
    if unused:
        raise ValueError(
            "`weight_names` must name weights of the model, of rank 2 or more. "
            f"Received: {sorted(unused)}"
        )
    return result


def remove_spectral_norm(model: keras.Model) -> keras.Model:
    """Copy a model, replacing each `SpectralNorm` by its plain layer holding `W / sigma`.

    The copy gives the same outputs at no extra cost, and loads without tfops unless it has other
    tfops layers. It is not compiled.

    Args:
        model: A built Functional or Sequential model.

    Returns:
        A model with the same input and output shapes.

    >>> wrapped = tfops.layers.SpectralNorm(keras.layers.Dense(2))
    >>> plain = tfops.remove_spectral_norm(keras.Sequential([keras.Input((4,)), wrapped]))
    >>> round(float(np.linalg.norm(plain.layers[0].kernel.numpy(), 2)), 3)
    1.0
    """
    return _copy(model, fold=True)


def _copy(model: keras.Model, fold: bool) -> keras.Model:
    """A copy with equal weights. With `fold`, plain layers stand in for the wrappers."""
    if not is_graph(model):
        raise ValueError(
            "`model` must be a built Functional or Sequential model; in a subclassed one, wrap the "
            f"layers yourself. Received: {model!r}"
        )
    pairs = []
    seen: set[int] = set()

    def clone(layer: keras.Layer) -> keras.Layer:
        if not layer.variables:  # lookup tables and Lambdas don't survive their configs
            return layer
        if not seen.isdisjoint(map(id, layer.weights)):
            raise ValueError(
                "`model` must share whole layers: wrap a layer once, and share the wrapper. "
                f"Received: `{layer.name}`, which holds weights of another layer"
            )
        seen.update(map(id, layer.weights))
        config = keras.saving.serialize_keras_object(layer)
        config = _unwrapped(config) if fold else config
        # The config comes from a live layer, not from a file, so a Lambda in it is safe to load.
        copy = keras.saving.deserialize_keras_object(
            config, _custom_objects(layer), safe_mode=False
        )
        if fold and any(isinstance(x, SpectralNorm) for _, x in walk(copy)):
            raise ValueError(
                "`model` must hold each SpectralNorm as a layer, or in the config of one. "
                f"Received: the {type(layer).__name__} `{layer.name}`, which makes its own"
            )
        pairs.append((layer, copy))
        return copy

    result = rebuild(model, clone, {})
    for layer, copy in pairs:
        _transfer(layer, copy, fold)
    return result


def _custom_objects(layer: keras.Layer) -> dict[str, Any]:
    """The classes and activations in `layer`, which may not be registered."""
    found: Any = [x for _, y in walk(layer) for x in (type(y), getattr(y, "activation", None))]
    return {x.__name__: x for x in found if hasattr(x, "__name__")}


def _transfer(source: keras.Layer, target: keras.Layer, fold: bool) -> None:
    layers = [layer for _, layer in walk(source)]
    wrappers = [layer for layer in layers if fold and isinstance(layer, SpectralNorm)]
    folded = {id(variable): x for wrapper in wrappers for variable, x in wrapper._assignments()}
    kept = [layer for layer in layers if layer not in wrappers]
    for layer, (_, copy) in zip(kept, walk(target), strict=True):
        copy_state(layer, copy, folded)


def _unwrapped(config: Any) -> Any:
    """`config` with each SpectralNorm replaced by its layer, under the wrapper's name."""
    if isinstance(config, dict):
        config = {key: _unwrapped(value) for key, value in config.items()}
        if config.get("registered_name") != "tfops>SpectralNorm":
            return config
        return in_place_of(config, config["config"]["layer"])
    return type(config)(map(_unwrapped, config)) if type(config) in (list, tuple) else config
