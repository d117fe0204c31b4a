"""What every layer and loss shares."""

import inspect
import itertools
from typing import Any

import keras
import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import on_host
from tfops._core.packing import Packing, SparePacking, as_rows
from tfops._core.precision import widened
from tfops._keras.forms import KnowsForm
from tfops._keras.quirks.activity import OwnActivityLoss
from tfops._keras.quirks.masks import mask_keywords, mask_of
from tfops._keras.shapes import is_ragged
from tfops._keras.stepwise import ignores_zeros

register = keras.saving.register_keras_serializable(package="tfops")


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

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self._arguments}}


def _real_values(y: Any, mask: Any, has_steps: bool, allow_zeros: bool) -> tf.Tensor:
    """The real steps of `y`, as one batch. Under XLA, steps of zeros may follow them."""
    values, mask = (getattr(x, "flat_values", x) for x in (y, mask))
    padded = has_steps and not is_ragged(y) if mask is None else mask.shape.rank == 2
    values = as_rows(values).values if padded else values
    if mask is None:
        return values
    packing = SparePacking if allow_zeros and mode.current().inside_xla else Packing
    return packing(on_host(tf.cast)(mask, tf.bool)).pack(values)
