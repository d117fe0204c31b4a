"""What every layer and loss shares."""

import enum
import inspect
import itertools
from typing import Any

import keras
import tensorflow as tf

from tfops._core.indexing import on_host, widened
from tfops._core.packing import Packing, as_rows
from tfops._core.room import (
    cut_to_real,
    has_room,
    is_compiled_whole,
    opened,
    real_slots,
    where_real,
)
from tfops._keras.private import OwnActivityLoss, mask_keywords, mask_of, upstream
from tfops._keras.shapes import comes_later, is_ragged, is_tensor
from tfops._keras.sources import makes_mask
from tfops._keras.stepwise import ignores_zeros
from tfops._keras.sublayers import walk

register = keras.saving.register_keras_serializable(package="tfops")
# What reads and writes an argument, by the last word of its name.
_MODULES = {
    "activation": keras.activations,
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


# Telling from its calls whether a layer will get ragged or padded batches.
#
# Keras decides in `compile` whether XLA gets the whole model, and has often made only symbolic
# calls by then. Their tensors lose the flag `ragged` after most layers, so a padded batch needs a
# sign too.


class Form(enum.IntEnum):
    """What is known of a layer's input. A higher value overrides a lower one."""

    UNKNOWN = 0
    PADDED = 1  # there is a mask, or a fixed number of steps
    RAGGED = 2  # some tensor is, or was computed from one that is


class KnowsForm(keras.Layer):
    """A layer that keeps the highest `Form` of its calls."""

    _form = Form.UNKNOWN

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        if self._form is not Form.RAGGED:
            self._read_form(list(filter(is_tensor, keras.tree.flatten((args, kwargs)))), kwargs)
        return outputs

    def _form_changed(self) -> None:
        pass

    def _read_form(self, tensors: list[Any], kwargs: dict[str, Any]) -> None:
        symbolic = list(filter(comes_later, tensors))
        before, operations = upstream(symbolic, stop=lambda x: isinstance(x, KnowsForm))
        holders = [x for x in operations if isinstance(x, keras.Layer)] + [self] * bool(symbolic)
        layers = [x for holder in holders for _, x in walk(holder)]
        form = max(x._form for x in [self, *operations] if isinstance(x, KnowsForm))
        if any(map(is_ragged, tensors + before)):
            form = Form.RAGGED
        elif form is Form.UNKNOWN:
            masked = any(mask_of(x) is not None for x in before)
            masked = masked or any(map(makes_mask, layers))
            form = Form.PADDED if masked or _is_padded(tensors, kwargs) else form
        # Tell layers in wrappers and inner models too: their inputs have no history to read.
        for layer in [self, *layers]:
            if isinstance(layer, KnowsForm) and form > layer._form:
                layer._form = form
                layer._form_changed()


def _is_padded(tensors: list[Any], kwargs: dict[str, Any]) -> bool:
    if all(None not in tuple(x.shape)[1:] for x in tensors):
        return True
    masks = [x for name, x in kwargs.items() if name.endswith("mask")]
    masks += [mask_of(x) for x in tensors if not comes_later(x)]
    return any(map(is_tensor, keras.tree.flatten(masks)))


def check_backend(owner: object) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{type(owner).__name__} needs Keras's TensorFlow backend: set "
            "KERAS_BACKEND=tensorflow before importing Keras. "
            f"Received: the backend {keras.backend.backend()!r}"
        )


class BaseLayer(OwnActivityLoss, KnowsForm):
    """Gives a layer its config, and an activity loss that covers the real steps alone."""

    _arguments: tuple[str, ...] = ()  # the attributes that go into the config as they are
    _objects: tuple[str, ...] = ()  # and those that `_keep` has set
    _over_steps = False  # if false, leave the activity loss of dense outputs to Keras
    _has_steps: tuple[bool, ...] = (True,)  # for each output, whether it has an axis of steps

    def __init__(self, **kwargs: Any) -> None:
        check_backend(self)
        super().__init__(**kwargs)
        self.supports_masking = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._penalises(args, kwargs):
            return super().__call__(*args, **kwargs)
        outputs = self._call_without_activity_loss(*args, **kwargs)
        for loss in self._activity_losses(outputs, *args, **kwargs):
            self.add_loss(loss)
        return outputs

    def stateless_call(
        self,
        trainable_variables: Any,
        non_trainable_variables: Any,
        *args: Any,
        return_losses: bool = False,
        **kwargs: Any,
    ) -> Any:
        state = (trainable_variables, non_trainable_variables)
        results = super().stateless_call(*state, *args, return_losses=return_losses, **kwargs)
        if return_losses and self._penalises(args, kwargs):
            return *results[:2], [*self._activity_losses(results[0], *args, **kwargs), *results[2]]
        return results

    def _penalises(self, *given: Any) -> bool:
        if self.activity_regularizer is None:
            return False
        return self._over_steps or any(map(is_ragged, keras.tree.flatten(given)))

    def _activity_losses(self, outputs: Any, /, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
        """For each real output, the loss of its real steps over the number of rows."""
        outputs, losses = keras.tree.flatten(outputs), []
        if not tf.is_tensor(outputs[0]):
            return []
        masks = list(map(mask_of, outputs))
        if all(mask is None for mask in masks):
            # Keras puts no mask on the outputs in a stateless call, or for some keyword masks.
            signature = inspect.signature(self.call)
            name = next(iter(signature.parameters))
            first = args[0] if args else kwargs[name]
            given = kwargs.get(mask_keywords(signature).get(name, "mask"))
            given = keras.tree.map_structure(mask_of, first) if given is None else given
            masks = keras.tree.flatten(self.compute_mask(first, given))
        for y, mask, has_steps in itertools.zip_longest(outputs, masks, self._has_steps):
            values = _real_values(y, mask, has_steps, ignores_zeros(self.activity_regularizer))
            loss = self.activity_regularizer(widened(values))
            rows = y.nrows() if is_ragged(y) else tf.shape(y)[0]
            losses.append(tf.math.divide_no_nan(loss, tf.cast(rows, loss.dtype)))
        return losses

    def _keep(self, **objects: Any) -> None:
        """Set attributes to activations, initializers, regularizers and constraints."""
        self._objects = (*self._objects, *objects)
        for name, value in objects.items():
            setattr(self, name, _MODULES[name.split("_")[-1]].get(value))

    def _weight(self, name: str, shape: Any, prefix: str = "", **options: Any) -> keras.Variable:
        """Add a weight, with the initializer, regularizer and constraint of its name or prefix."""
        kinds = ("initializer", "regularizer", "constraint")
        own = {kind: getattr(self, f"{prefix or name}_{kind}") for kind in kinds}
        return self.add_weight(name=name, shape=shape, **own | options)

    def get_config(self) -> dict[str, Any]:
        objects = {x: _MODULES[x.split("_")[-1]].serialize(getattr(self, x)) for x in self._objects}
        return super().get_config() | {x: getattr(self, x) for x in self._arguments} | objects


def _real_values(y: Any, mask: Any, has_steps: bool, allow_zeros: bool) -> tf.Tensor:
    """The real steps of `y`, as one batch. Under XLA, steps of zeros may lie among them."""
    y, mask = opened(y), opened(mask)
    values, mask = (getattr(x, "flat_values", x) for x in (y, mask))
    padded = has_steps and not is_ragged(y) if mask is None else mask.shape.rank == 2
    values = as_rows(values).values if padded else values
    if mask is None and is_ragged(y) and has_room():
        mask = real_slots(y)
    if mask is None:
        return values
    mask = on_host(tf.cast)(mask, tf.bool)
    if has_room() or (allow_zeros and is_compiled_whole()):
        mask = tf.reshape(mask, [-1])
        return where_real(mask, values) if allow_zeros else cut_to_real(values, mask)
    return Packing(mask).pack(values)
