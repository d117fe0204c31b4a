"""Putting the steps of `fit`, `evaluate` and `predict` through `compiled`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._jit.function import compiled
from tfops._jit.replicas import on_replica, without_effects
from tfops._keras.private import (
    build_on_first_replica,
    without_cudnn,
    without_jit_compile,
)


def compile_steps(model: keras.Model) -> None:
    """Set methods on the instance. Keras saves none of those, so its files stay as they were."""
    if hasattr(model.make_train_function, "set_by_jit"):
        return
    for kind in ("train", "test", "predict"):
        _compile_step(model, kind)
    build_on_first_replica(model)


def _compile_step(model: keras.Model, kind: str) -> None:
    step, make = getattr(model, f"{kind}_step"), getattr(model, f"make_{kind}_function")

    def make_compiled(force: bool = False) -> Any:
        # `compile` drops the function, and the old program holds the old loss and optimizer.
        if force or getattr(model, f"{kind}_function") is None:
            _set(model, f"{kind}_step", _step(model, step))
        with without_jit_compile(model):  # the step around the program must stay plain
            return make(force)

    _set(model, f"make_{kind}_function", make_compiled)
    setattr(model, f"{kind}_function", None)


def _set(model: keras.Model, name: str, method: Any) -> None:
    method.set_by_jit = True
    vars(model)[name] = method


def _step(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    whole = compiled(step, autograph=False)
    forward = compiled(functools.partial(without_effects, model, model.call), autograph=False)

    def run(data: Any) -> Any:
        if model.run_eagerly:
            return step(data)
        with without_cudnn(model):
            if not tf.distribute.has_strategy():
                return whole(data)
            return on_replica(model, step, forward, data)

    return run
