"""What every layer and loss shares, and the base of the layers over steps."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from tfops._core import mode
from tfops._core.precision import accumulator
from tfops._keras.lost_masks import warn_if_mask_was_lost
from tfops._keras.quirks.activity import OwnActivityLoss
from tfops._keras.quirks.callers import cloning_ragged_model
from tfops._keras.quirks.compiling import keep_uncompiled
from tfops._keras.shapes import Shape, is_ragged
from tfops._keras.steps import Steps

register = keras.saving.register_keras_serializable(package="tfops")


def check_backend(owner: object) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{type(owner).__name__} needs Keras's TensorFlow backend: set "
            "KERAS_BACKEND=tensorflow before importing Keras. "
            f"Received: the backend {keras.backend.backend()!r}"
        )


def for_layer(training: Any) -> contextlib.AbstractContextManager[None]:
    """The mode in which a layer calls its raw op."""
    return mode.for_layer(training)


class PenalisingLayer(OwnActivityLoss):
    """A layer whose outputs may be ragged or masked, which Keras's activity loss can't handle."""

    def _penalise(self, outputs: tf.Tensor | tf.RaggedTensor) -> None:
        """Add the activity loss of the real steps, over the number of rows."""
        if (regularizer := self._take_regularizer()) is not None:
            ragged = isinstance(outputs, tf.RaggedTensor)
            values = outputs.flat_values if ragged else outputs
            loss = regularizer(tf.cast(values, accumulator(values.dtype)))
            rows = outputs.nrows() if ragged else tf.shape(outputs)[0]
            self.add_loss(tf.math.divide_no_nan(loss, tf.cast(rows, loss.dtype)))

    def _penalise_steps(self, outputs: Any, mask: Any) -> None:
        """`_penalise` ragged or masked `outputs`, and leave any others to Keras."""
        if self.activity_regularizer is not None and (is_ragged(outputs) or mask is not None):
            self._penalise(Steps(outputs, mask).rows)


class StepLayer(PenalisingLayer):
    """A layer over the steps of a ragged batch, or of a padded one with a mask."""

    _reads_rows = True  # and not each step alone

    def __init__(self, **kwargs: Any) -> None:
        check_backend(self)
        super().__init__(**kwargs)
        self.supports_masking = True
        keep_uncompiled(self)
        self._cloned_from_ragged = cloning_ragged_model()
        self._looked_for_mask = False

    def _steps(self, inputs: Any, mask: Any) -> Steps:
        steps = Steps(inputs, mask)
        if steps.padded and mask is None and not self._looked_for_mask:
            self._looked_for_mask = True
            warn_if_mask_was_lost(self)
        return steps

    def _features(self, shape: Shape, built_for: int | None = None) -> int:
        if len(shape) < 3 or shape[-1] is None:
            raise ValueError(
                f"The input of `{self.name}` must have shape [rows, steps, features], with a fixed "
                "number of features; `tf.ragged.constant` leaves the features ragged unless it is "
                f"given `ragged_rank=1`. Received: shape {tuple(shape)}"
            )
        if built_for not in (None, shape[-1]):
            raise ValueError(
                f"The input of `{self.name}` must have the {built_for} features that it was built "
                f"for, on the last axis. Received: shape {tuple(shape)}"
            )
        return shape[-1]

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(keras.tree.map_structure(lambda x: x.shape, inputs))
        ragged = is_ragged(keras.tree.flatten(inputs)[0])
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self.activity_regularizer)
        return {**super().get_config(), "activity_regularizer": regularizer}
