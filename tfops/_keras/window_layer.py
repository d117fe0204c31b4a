"""The base of the layers whose windows may shrink the rows."""

from typing import Any

import tensorflow as tf

from tfops._core.packing import front_mask, pad_rows
from tfops._keras.quirks.logits import with_logits
from tfops._keras.quirks.masks import comes_later
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps
from tfops._ops.window import Window


class WindowLayer(StepLayer):
    """In a padded batch, the steps of rows that shrink move to the front."""

    _window: Window

    def _restore(self, outputs: tf.RaggedTensor, steps: Steps) -> Any:
        if self._window.keeps_lengths:
            return steps.restore(outputs.flat_values)
        if not steps.padded:
            return outputs
        mask = self._output_mask(steps.inputs, steps.mask)
        return with_logits(lambda x: pad_rows(x, mask, spare=steps.spare), outputs.flat_values)

    def _output_mask(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return front_mask(inputs, mask, self._window.output_length)

    def _output_steps(self, steps: int | None) -> int | None:
        return None if steps is None else self._window.output_length(steps)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None or self._window.keeps_lengths:
            return mask
        if comes_later(inputs) or isinstance(inputs, tf.RaggedTensor):
            return None
        return self._output_mask(inputs, mask)


def single(value: Any) -> Any:
    """Keras's 1D layers also take, and report, their sizes as tuples of one."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value
