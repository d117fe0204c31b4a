"""The bases of the layers over steps."""

from typing import Any

import keras
import tensorflow as tf

from tfops._core import mode
from tfops._keras.base import BaseLayer
from tfops._keras.forms import Form
from tfops._keras.lost_masks import warn_if_mask_was_lost
from tfops._keras.quirks.callers import cloning_ragged_model
from tfops._keras.shapes import Shape, is_nested, is_ragged, shapes_of
from tfops._keras.steps import Steps
from tfops._keras.stepwise import ignores_zeros


class StepLayer(BaseLayer):
    """A layer over the steps of a ragged batch, or of a padded one with a mask.

    A subclass writes `_compute` and `compute_output_shape`.
    """

    _over_steps = True
    _reads_rows = True  # false for a layer that treats each step alone

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False  # `_form_changed` turns it on if the input is padded
        self._cloned_from_ragged = cloning_ragged_model()
        self._looked_for_mask = False

    def _form_changed(self) -> None:
        """Allow XLA only for padded input. On ragged input it would compile for each length."""
        self.supports_jit = self._form is Form.PADDED and self._can_keep_shapes()

    def _can_keep_shapes(self) -> bool:
        """Whether the layer gives the same results on rows that end with a spare one."""
        return ignores_zeros(self._regularizer)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        with mode.for_layer(training):
            steps, others = self._read(inputs, mask)
            with mode.spare_row(steps.spare):
                outputs = self._compute(steps.rows, **others)
            return self._restore(outputs, steps)

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        """The real steps, and any further arguments of `_compute`."""
        return self._steps(inputs, mask), {}

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        """The layer's maths, on ragged rows."""
        raise NotImplementedError

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        """The outputs in the form of the input: ragged or padded."""
        return steps.restore(outputs.flat_values)

    def _steps(self, inputs: Any, mask: Any) -> Steps:
        keep_shapes = mode.current().inside_xla and self._can_keep_shapes()
        steps = Steps(inputs, mask, keep_shapes=keep_shapes)
        self._look_for_mask(steps)
        return steps

    def _look_for_mask(self, steps: Steps) -> None:
        if steps.padded and steps.mask is None and not self._looked_for_mask:
            self._looked_for_mask = True
            warn_if_mask_was_lost(self)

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
        shape, given = self.compute_output_shape(shapes_of(inputs)), keras.tree.flatten(inputs)
        return keras.KerasTensor(shape, self._output_dtype(given[0]), ragged=self._ragged(*given))

    def _output_dtype(self, first: keras.KerasTensor) -> str:
        return first.dtype

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_ragged(inputs[0])

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self.activity_regularizer)
        return {**super().get_config(), "activity_regularizer": regularizer}


class RowLayer(StepLayer):
    """A `StepLayer` that gives one dense result for each row, and so uses up the mask."""

    _has_steps = (False,)
    _uses_up_mask = True

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        return steps.of_real_rows(outputs)

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_nested(inputs[0])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None
