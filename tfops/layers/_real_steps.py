"""What `remove_padding` puts after a layer whose mask the original follows."""

from typing import Any

import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host
from tfops._core.room import closed, opened, real_slots
from tfops._keras.base import register
from tfops._keras.shapes import is_ragged
from tfops.layers._to_ragged import ToRagged


@register
class RealSteps(ToRagged):
    """Drop the masked steps of ragged rows, or with `strict`, refuse any.

    To drop a step is the same as to mask it only if every later layer would have skipped it.
    """

    _arguments = ("strict",)

    def __init__(self, strict: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strict = strict

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        if self.strict and is_ragged(mask):
            with mode.for_layer(training):
                mask = closed(on_host(self._checked)(opened(mask)))
        return super().call(inputs, mask, training)

    def _checked(self, mask: tf.RaggedTensor) -> tf.RaggedTensor:
        masked = tf.reduce_sum(tf.cast(real_slots(mask) & ~mask.flat_values, tf.int32))
        message = (
            f"The rows that reach `{self.name}` must hold no step that the layer before it masks, "
            "such as the id 0. Take such padding out of the rows. If those steps are real, as "
            "unknown words are, make the original without `mask_zero=True` or `Masking`, and "
            "convert it again. Received: {} such steps"
        )
        return mask.with_flat_values(checks.require(mask.flat_values, masked < 1, message, masked))
