"""Keeping two of Keras's transformations off the layers whose weights are substituted."""

from typing import Any

import keras

from tfops._keras.quirks.sublayers import walk


def never_rematerialise(layer: keras.Layer) -> None:
    """A layer made under `RematScope` runs again in the backward pass, after any scope has ended.

    It keeps the mode in `_remat_mode`. That of "activations" alone reads no weight.
    """
    for _, x in walk(layer):
        if getattr(getattr(x, "_remat_mode", None), "mode", "activations") != "activations":
            x._remat_mode = None


def never_quantise(layer: Any) -> None:
    """`Model.quantize` skips a layer whose own `quantize` isn't implemented, and warns."""
    layer.quantize = _refuse


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "SpectralNorm needs float weights: call `remove_spectral_norm` first, then quantise. "
        "Received: a call of `quantize` on a normalised layer, which stays as it was"
    )
