"""Repeating a row's vector at each of its steps, as a layer."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._core.rows import outer_rows
from tfops._keras.base import register
from tfops._keras.private import masks_of
from tfops._keras.shapes import Shape, is_ragged, shapes_of, split_shape
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps


@register
class SequenceExpand(StepLayer):
    """Called on `[per_row, steps]`: repeat each row's vector at every real step of that row.

    Shapes:
        `[rows, features...]` and ragged or padded `[rows, steps, ...]` give `[rows, steps,
        features...]`, with the mask of `steps`. For nested steps, `per_row` has their outer levels.

    >>> steps = tf.ragged.constant([[7, 7], [], [7]])
    >>> tfops.layers.SequenceExpand()([tf.constant([[1.0], [2.0], [3.0]]), steps]).to_list()
    [[[1.0], [1.0]], [], [[3.0]]]
    """

    _steps_position = 1

    def _read(self, inputs: Sequence[Any], mask: Any) -> tuple[Steps, dict[str, Any]]:
        self.compute_output_shape(shapes_of(inputs))
        if getattr(inputs[0], "ragged_rank", 0) >= getattr(inputs[1], "ragged_rank", 1):
            raise ValueError(
                f"`{self.name}` must be called on [per_row, steps], in that order: `per_row` has "
                f"no steps. Received: shapes {[tuple(x.shape) for x in inputs]}"
            )
        steps = self._steps(inputs[1], masks_of(inputs, mask)[1], 1)
        # The raw op checks this too, but calls the two `x` and `y`.
        if steps.rows.ragged_rank > 1:
            like = "the outer rows of `steps`"
            per_row = checks.same_steps("per_row", inputs[0], outer_rows(steps.rows), like)
        else:
            rule = "`per_row` must have one entry for each row of `steps`. Received: {} for {} rows"
            per_row = checks.same_sizes(inputs[0], tf.shape(inputs[0])[0], steps.row_count, rule)
        return steps, {"per_row": per_row}

    def _compute(self, rows: tf.RaggedTensor, per_row: Any = None) -> tf.RaggedTensor:
        return raw.sequence_expand(per_row, rows)

    def compute_mask(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        return masks_of(inputs, mask)[1]

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        ranks = [len(shape) if isinstance(shape, Sequence) else 0 for shape in input_shape]
        if len(ranks) != 2 or ranks[0] < 1 or ranks[1] < 2:
            raise ValueError(
                f"`{self.name}` must be called on [per_row, steps], of shapes [rows, features...] "
                f"and [rows, steps, ...]. Received: shapes {input_shape}"
            )
        outer = split_shape(input_shape[1])[0]
        return (*outer, *input_shape[0][len(outer) - 1 :])

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_ragged(inputs[1])
