"""Putting the steps of `fit`, `evaluate` and `predict` through `compiled`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfops._jit.function import compiled
from tfops._keras.private import (
    build_on_first_replica,
    logits_of,
    mask_of,
    set_logits,
    with_mask,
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
    forward = compiled(functools.partial(_without_effects, model, model.call), autograph=False)

    def run(data: Any) -> Any:
        if model.run_eagerly:
            return step(data)
        with without_cudnn(model):
            if not tf.distribute.has_strategy():
                return whole(data)
            with _calling(model, functools.partial(_on_replica, model, forward)):
                return step(data)

    return run


# Under a strategy the replicas must meet, to add up gradients and statistics, and an XLA program
# can't wait for another. So there the model's forward and backward passes are compiled, and its
# loss and updates are not.


@contextlib.contextmanager
def _calling(model: keras.Model, call: Any) -> Iterator[None]:
    """The replicas take turns inside this, so the first to leave must not undo it for the rest."""
    current = vars(model).get("call")
    if hasattr(current, "set_by_jit"):
        call = current
    else:
        call.own, call.replicas = current, 0
        _set(model, "call", call)
    call.replicas += 1
    try:
        yield
    finally:
        call.replicas -= 1
        if not call.replicas:
            del vars(model)["call"]
            vars(model).update({"call": call.own} if call.own else {})


def _without_effects(model: keras.Model, call: Any, args: Any, kwargs: Any) -> Any:
    """The outputs with their masks and logits, the new state, and the added losses."""
    with keras.StatelessScope(collect_losses=True) as scope:
        outputs = call(*args, **kwargs)
    extras = [(mask_of(y), logits_of(y)) for y in keras.tree.flatten(outputs)]
    return outputs, extras, list(map(scope.get_current_value, _state_of(model))), scope.losses


def _state_of(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *(x for layer in model.layers for x in layer.metrics_variables)]


def _on_replica(model: keras.Model, forward: Any, *args: Any, **kwargs: Any) -> Any:
    outputs, extras, state, losses = forward(args, kwargs)
    _wait_for_all_verdicts(model, outputs)
    for variable, value in zip(_state_of(model), state, strict=True):
        if value is not None:
            variable.assign(value)
    for loss in losses:
        model.add_loss(loss)
    for y, (mask, logits) in zip(keras.tree.flatten(outputs), extras, strict=True):
        if mask is not None:
            with_mask(y, mask)
        if logits is not None:
            set_logits(y, logits)
    return outputs


def _wait_for_all_verdicts(model: keras.Model, outputs: Any) -> None:
    """A variable isn't written until earlier reads of it are done, so make one wait for all."""
    own = tf.size(tf.nest.flatten(outputs, expand_composites=True)[0])
    joined = tf.distribute.get_replica_context().merge_call(
        lambda strategy, x: tf.add_n(strategy.experimental_local_results(x)), args=(own,)
    )
    optimizer = getattr(model, "optimizer", None)
    with tf.control_dependencies([joined]):
        for variable in (*model.variables, *(optimizer.variables if optimizer else ())):
            variable.value.read_value()
