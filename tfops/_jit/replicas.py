"""A model's step on one of several replicas.

The replicas must meet, to add up gradients and statistics, and an XLA program can't wait for
another. So the model's forward and backward passes are compiled, and its loss and updates are not.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._keras.private import keeping_losses, logits_of, mask_of, set_logits, with_mask
from tfops._keras.sublayers import walk

# The state from this replica's latest forward pass, until its loss too has passed its checks.
_PENDING: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("tfops_pending")


def on_replica(model: keras.Model, step: Callable[[Any], Any], forward: Any, data: Any) -> Any:
    """`step(data)`, in which `forward`, the compiled `without_effects`, stands in for `call`."""
    for _, layer in walk(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized:
            raise ValueError(
                "Under `tfops.jit` and a strategy, a batch norm must have `synchronized=False`, "
                f"since a compiled replica can't wait for the others. Received: `{layer.name}`"
            )
    _PENDING.set([])
    call = functools.partial(_call, model, forward)
    compute_loss = functools.partial(_compute_loss, model, model.compute_loss)
    with _replacing(model, "call", call), _replacing(model, "compute_loss", compute_loss):
        results = step(data)
    _assign_pending(model)
    return results


@contextlib.contextmanager
def _replacing(model: keras.Model, name: str, method: Any) -> Iterator[None]:
    """The replicas take turns inside this, so the first to leave must not undo it for the rest."""
    current = vars(model).get(name)
    if hasattr(current, "set_by_jit"):
        method = current
    else:
        method.set_by_jit, method.own, method.replicas = True, current, 0
        vars(model)[name] = method
    method.replicas += 1
    try:
        yield
    finally:
        method.replicas -= 1
        if not method.replicas:
            del vars(model)[name]
            vars(model).update({name: method.own} if method.own else {})


def without_effects(model: keras.Model, call: Any, args: Any, kwargs: Any) -> Any:
    """The outputs with their masks and logits, the new state, and the added losses."""
    with keras.StatelessScope(collect_losses=True) as scope:
        outputs = call(*args, **kwargs)
    extras = [(mask_of(y), logits_of(y)) for y in keras.tree.flatten(outputs)]
    return outputs, extras, list(map(scope.get_current_value, _state_of(model))), scope.losses


def _state_of(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *(x for layer in model.layers for x in layer.metrics_variables)]


def _call(model: keras.Model, forward: Any, *args: Any, **kwargs: Any) -> Any:
    _assign_pending(model)
    outputs, extras, state, losses = forward(args, kwargs)
    _PENDING.set(
        [pair for pair in zip(_state_of(model), state, strict=True) if pair[1] is not None]
    )
    _write_nothing_before(model, outputs)
    for loss in losses:
        model.add_loss(loss)
    for y, (mask, logits) in zip(keras.tree.flatten(outputs), extras, strict=True):
        if mask is not None:
            with_mask(y, mask)
        if logits is not None:
            set_logits(y, logits)
    return outputs


def _compute_loss(model: keras.Model, compute_loss: Any, *args: Any, **kwargs: Any) -> Any:
    loss = compute_loss(*args, **kwargs)
    _write_nothing_before(model, loss)
    _assign_pending(model)
    return loss


def _assign_pending(model: keras.Model) -> None:
    with keeping_losses(model):
        for variable, value in _PENDING.get():
            variable.assign(value)
    _PENDING.set([])


def _write_nothing_before(model: keras.Model, results: Any) -> None:
    """Make every later assignment wait for the `results` of all replicas, which may raise.

    A variable isn't written until earlier reads of it are done, so a read can do the waiting.
    """
    own = checks.after(tf.nest.flatten(results, expand_composites=True)[0], tf.constant(0))
    with keeping_losses(model):
        joined = tf.distribute.get_replica_context().merge_call(
            lambda strategy, x: tf.add_n(strategy.experimental_local_results(x)), args=(own,)
        )
    optimizer = getattr(model, "optimizer", None)
    with tf.control_dependencies([joined]):
        for variable in (*model.variables, *(optimizer.variables if optimizer else ())):
            variable.value.read_value()
