"""Copying a model with spectral normalisation added or folded away."""

from collections.abc import Callable
from typing import Any

import keras

from tfops.layers import SpectralNorm
from tfops.layers._kernels import find_kernels
from tfops.layers._sublayers import own_weights, walk

Convert = Callable[[keras.Layer], keras.Layer]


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
        kernels = find_kernels(layer, names)
        if not kernels:
            return layer
        own = [name for name in names or () if any(k.answers_to(name) for k in kernels)]
        unused.difference_update(own)
        settings = {**options, "weight_names": own or None, "trainable": layer.trainable}
        return SpectralNorm(layer, name=layer.name, **settings)

    # Copy first, so that each wrapper warms up on the real weights.
    result = _rebuild(_copy(model, fold=False), wrap, {})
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
    if not _is_graph(model):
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

    result = _rebuild(model, clone, {})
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
        # By name, since freezing a weight, as LoRA does, can change the order.
        old, new = (sorted(own_weights(x), key=_stem) for x in (layer, copy))
        for weight, copied in zip(old, new, strict=True):
            copied.assign(folded.get(id(weight), weight))
            copied.trainable = weight.trainable
        if isinstance(copy, keras.layers.Normalization):
            copy.finalize_state()  # it computes with copies of its weights
        if hasattr(layer, "set_vocabulary") and layer.vocabulary_size() != copy.vocabulary_size():
            copy.set_vocabulary(layer.get_vocabulary())


def _stem(weight: keras.Variable) -> str:
    """The name without the counter that Keras gives unnamed weights."""
    return weight.name.rstrip("0123456789").rstrip("_")


def _unwrapped(config: Any) -> Any:
    """`config` with each SpectralNorm replaced by its layer, under the wrapper's name."""
    if isinstance(config, dict):
        config = {key: _unwrapped(value) for key, value in config.items()}
        if config.get("registered_name") != "tfops>SpectralNorm":
            return config
        inner = config["config"]["layer"]
        inner["config"]["name"] = config["config"]["name"]
        return {**inner, **{key: config[key] for key in ("name", "inbound_nodes") if key in config}}
    return type(config)(map(_unwrapped, config)) if type(config) in (list, tuple) else config


def _is_graph(layer: Any) -> bool:
    if isinstance(layer, keras.Sequential):
        return layer.built and hasattr(layer, "inputs")
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def _rebuild(model: keras.Model, convert: Convert, done: dict[int, Any]) -> keras.Model:
    """The graph of `model`, and of the models in it, over converted layers."""

    def visit(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # an op such as `x + y`
            return type(layer).from_config(layer.get_config())
        if id(layer) not in done:
            done[id(layer)] = _rebuild(layer, convert, done) if _is_graph(layer) else convert(layer)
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
