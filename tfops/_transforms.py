"""Copying a model with spectral normalisation added or folded away, and measuring its norms."""

import itertools
from collections.abc import Collection
from typing import Any

import keras

from tfops._keras.model_copy import copy_model, rebuild
from tfops._keras.spectral import find_targets
from tfops._keras.sublayers import named_layers, walk
from tfops.layers import SpectralNorm


def add_spectral_norm(
    model: keras.Model, *, exclude: Collection[str | type] = (), **options: Any
) -> keras.Model:
    """Copy a model, wrapping every layer that has a kernel or an embedding table in `SpectralNorm`.

    Nested models are converted too, shared layers stay shared, and layers keep their names. The
    copy has its own weights, with the values of the original's, and is not compiled. Layers with
    no state to train, such as lookups, are shared with the original.

    Dividing each weight by its norm changes what a model computes. For a trained model, pass
    `learn_gain=True`, which keeps its outputs.

    Args:
        model: A built Functional or Sequential model.
        exclude: The names and classes of layers to leave alone, with all that is inside them.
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

    copy = copy_model(model, fold=False)  # first, so that each wrapper warms up on the real weights
    spared = {id(x) for layer in named_layers(copy, "exclude", exclude) for x in layer.weights}

    def wrap(layer: keras.Layer) -> keras.Layer:
        found = find_targets(layer, names)
        own = [name for name in names or () if any(x.answers_to(name) for x in found)]
        unused.difference_update(own)
        targets = [x for x in found if id(x.variable) not in spared]
        if not targets:
            return layer
        if len(targets) < len(found):
            own = ["/".join(x.path) for x in targets]
            if any(x.answers_to(name) for name in own for x in found if x not in targets):
                raise ValueError(
                    "`exclude` must not leave out a weight that has the same name as one to "
                    f"normalise in the same layer. Received: {own} in the layer `{layer.name}`"
                )
        settings = {**options, "weight_names": own or None, "trainable": layer.trainable}
        return SpectralNorm(layer, name=layer.name, **settings)

    result = rebuild(copy, wrap, {})
    if unused:
        raise ValueError(
            "`weight_names` must name weights of the model, of rank 2 or more. "
            f"Received: {sorted(unused)}"
        )
    return result


def measure_spectral_norms(model: keras.Layer) -> dict[str, float]:
    """The true norm of each weight that a `SpectralNorm` makes its layer compute with, to 1e-4.

    That is the largest over the groups with `per_group`, and the convolution's own with
    `operator_norm`. No state changes.

    Args:
        model: A built model or layer.

    Returns:
        A dict by the weights' paths.

    >>> dense = keras.layers.Dense(2, kernel_initializer="identity", name="dense")
    >>> layer = tfops.layers.SpectralNorm(dense, max_norm=0.5, name="half")
    >>> _ = layer(tf.ones([1, 2]))
    >>> tfops.measure_spectral_norms(layer)
    {'half/dense/kernel': 0.5}
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}")
    norms: dict[str, float] = {}
    for _, layer in walk(model):
        if isinstance(layer, SpectralNorm):
            if not layer.built:
                raise ValueError(
                    f"`model` must be built; call it on a batch first. Received: `{layer.name}`"
                )
            for path, norm in layer._true_norms():
                # Layers of nested models may have one name.
                keys = itertools.chain([path], (f"{path}_{i}" for i in itertools.count(1)))
                norms[next(key for key in keys if key not in norms)] = norm
    return norms


def remove_spectral_norm(model: keras.Model) -> keras.Model:
    """Copy a model, replacing each `SpectralNorm` by its plain layer holding `W / sigma`.

    A learned gain is folded in too. The copy gives the same outputs at no extra cost, and loads
    without tfops unless it has other tfops layers. It is not compiled.

    Args:
        model: A built Functional or Sequential model.

    Returns:
        A model with the same input and output shapes.

    >>> wrapped = tfops.layers.SpectralNorm(keras.layers.Dense(2))
    >>> plain = tfops.remove_spectral_norm(keras.Sequential([keras.Input((4,)), wrapped]))
    >>> round(float(np.linalg.norm(plain.layers[0].kernel.numpy(), 2)), 3)
    1.0
    """
    return copy_model(model, fold=True)
