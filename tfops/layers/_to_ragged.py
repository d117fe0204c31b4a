"""From a padded batch with a mask to ragged rows."""

from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host
from tfops._core.room import closed, opened
from tfops._keras.base import register
from tfops._keras.shapes import Shape, is_ragged, split_shape
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps


@register
class ToRagged(StepLayer):
    """Drop the masked steps. Put it straight after the embedding: ragged rows can't lose a mask.

    Padded input with no mask is an error, since the mask was probably lost. A pretrained
    encoder gives no Keras mask, so pass one yourself: `ToRagged()(x, mask=attention_mask)`.

    Shapes:
        Padded `[rows, steps, ...]`, of any dtype, gives ragged `[rows, (steps), ...]`. Ragged rows
        stay as they are, less any masked steps. It undoes `ToPadded`, on nested rows too.

    >>> x = keras.layers.Embedding(5, 8, mask_zero=True)(np.array([[1, 2, 0], [0, 0, 3]]))
    >>> tfops.layers.ToRagged()(x).row_lengths().numpy().tolist()
    [2, 1]
    """

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        ragged = isinstance(inputs, tf.RaggedTensor)
        if mask is None and not ragged:
            raise ValueError(
                f"The padded input of `{self.name}` must have a mask. Put the layer straight after "
                "`Embedding(mask_zero=True)` or `Masking`, since many layers and operators drop "
                "one. After a pretrained encoder, which gives none, pass its attention mask: "
                f"`ToRagged()(x, mask=attention_mask)`. Received: shape {inputs.shape} with no mask"
            )
        with mode.for_layer(training):
            # The outer rows are ragged, and the innermost ones padded.
            if ragged and is_ragged(mask) and mask.flat_values.shape.rank == 2:
                mask = checks.same_steps("mask", mask, inputs, "the input")
                inner = Steps(opened(inputs).flat_values, opened(mask).flat_values).rows
                inner = on_host(inner.with_row_splits_dtype)(inputs.row_splits.dtype)
                rows = closed(inputs.with_flat_values(inner))
            else:
                rows = self._steps(inputs, mask).rows
        # TensorFlow's own ragged tensors have int64 splits, and don't combine with others.
        return rows if ragged else on_host(rows.with_row_splits_dtype)(tf.int64)

    def _can_keep_shapes(self) -> bool:
        return False

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer[:-1], None, *step)

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        # The mask's rank shows which axis holds the steps, even if its length is fixed.
        if mask is not None:
            steps = len(mask.shape) - 1
            shape = (*inputs.shape[:steps], None, *inputs.shape[steps + 1 :])
        return keras.KerasTensor(shape, inputs.dtype, ragged=True)
