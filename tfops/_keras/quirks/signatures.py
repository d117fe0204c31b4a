"""Keras routes shapes, masks and `training` by the signatures of `call` and `build`.

A wrapper with `*args` would get none of them, so it shows Keras the wrapped layer's signatures.
Keras reads that of `call` in `Layer.__init__`, and makes `build` a function of the instance.
"""

import functools
import inspect
from typing import Any

import keras


def takes_training(layer: keras.Layer) -> bool:
    return "training" in inspect.signature(layer.call).parameters


def take_signatures(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """Give `wrapper` the signatures of `layer`, plus `training`. Call it before `__init__`."""
    signature = inspect.signature(layer.call)
    if not takes_training(layer):
        training = inspect.Parameter("training", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), training], key=lambda p: p.kind)
        signature = signature.replace(parameters=parameters)
    call: Any = functools.partial(type(wrapper).call, wrapper)
    call.__signature__ = signature
    object.__setattr__(wrapper, "call", call)
    build: Any = wrapper.build
    build.__signature__ = inspect.signature(layer.build)
