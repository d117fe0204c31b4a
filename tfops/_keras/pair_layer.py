"""The bases of the layers that read two batches of rows, each with its own steps."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfops._core.packing import front_mask, pad_rows
from tfops._keras.quirks.logits import with_logits
from tfops._keras.quirks.masks import comes_later, masks_of
from tfops._keras.shapes import Shape, is_ragged, shapes_of, split_shape
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps


def is_pair(shapes: Any) -> bool:
    return isinstance(shapes[0], Sequence | tf.TensorShape)


class PairLayer(StepLayer):
    """Called on `[x, other]`, it gives the features of `x` on the steps of the other."""

    _call_form: str  # as in "[x, indices]"
    _other_needs_mask = False
    _steps_position = -1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if keras.tree.is_nested(args[0] if args else kwargs.get("inputs")):
            self._checks_values, self.supports_jit = True, False
        return super().__call__(*args, **kwargs)

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        self._check_pair(shapes_of(inputs))
        masks = masks_of(inputs, mask)
        spare = not any(map(is_ragged, inputs))  # either both get a spare row, or neither does
        x = self._steps(inputs[0], masks[0], 0, spare)
        if self._other_needs_mask:
            return self._steps(inputs[1], masks[1], 1, spare), {"x": x.rows}
        return Steps(inputs[1], masks[1], keep_shapes=x.spare), {"x": x.rows}

    def _check_pair(self, shapes: Any) -> None:
        if len(shapes) != 2 or not is_pair(shapes) or min(map(len, shapes)) < 2:
            raise ValueError(
                f"`{self.name}` must be called on {self._call_form}, each of shape "
                f"[rows, steps, ...]. Received: shapes {shapes}"
            )

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return masks_of(inputs, mask)[1]

    def compute_output_shape(self, input_shape: Any) -> Shape:
        self._check_pair(input_shape)
        return (*split_shape(input_shape[1])[0], *split_shape(input_shape[0])[1])

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_ragged(inputs[-1])


class GrowingLayer(PairLayer):
    """Makes each row of `x` `_factor` times as long, or on `[x, like]` as long as the other's.

    In a padded batch with no `like`, the steps of rows that grow move to the front.
    """

    _call_form = "x or [x, like]"
    _other_needs_mask = True
    _factor: int

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        if keras.tree.is_nested(inputs):
            return super()._read(inputs, mask)
        return self._steps(inputs, mask), {}

    def _compute(self, rows: tf.RaggedTensor, x: tf.RaggedTensor | None = None) -> Any:
        """The outputs, and whether they lie as the steps of `rows` do."""
        if x is None:
            return self._grow(rows, None), self._factor == 1
        return self._grow(x, rows), True

    def _grow(self, x: tf.RaggedTensor, like: tf.RaggedTensor | None) -> tf.RaggedTensor:
        raise NotImplementedError

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        outputs, in_place = outputs
        if in_place:
            return steps.restore(outputs.flat_values)
        if not steps.padded:
            return outputs
        mask = self._grown_mask(steps.inputs, steps.mask)
        return with_logits(lambda x: pad_rows(x, mask, spare=steps.spare), outputs.values)

    def _grown_mask(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return front_mask(inputs, mask, lambda length: length * self._factor)

    def _grown(self, outer: Shape) -> Shape:
        return (*outer[:-1], None if outer[-1] is None else outer[-1] * self._factor)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if keras.tree.is_nested(inputs):
            return super().compute_mask(inputs, mask)
        if mask is None or self._factor == 1:
            return mask
        return None if comes_later(inputs) or is_ragged(inputs) else self._grown_mask(inputs, mask)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        if is_pair(input_shape):
            return super().compute_output_shape(input_shape)
        outer, step = split_shape(input_shape)
        return (*self._grown(outer), *step)
