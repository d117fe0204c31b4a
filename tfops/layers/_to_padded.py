"""From ragged rows to a padded batch with a mask."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.packing import pad_rows, padding_mask
from tfops._core.room import closed, in_jit, longest_of
from tfops._core.rows import innermost_splits, with_innermost
from tfops._keras.base import register
from tfops._keras.following import padding_goes_unread
from tfops._keras.private import outermost, with_mask
from tfops._keras.shapes import Shape, comes_later, split_shape
from tfops._keras.step_layer import RowLayer


@register
class ToPadded(RowLayer):
    """Pad the real steps of each row at the end, and give the result a Keras mask.

    Args:
        length: The padded length, which no row may exceed. By default it is that of the longest
            row, and at least 1, since Keras's recurrent layers need a step.
        pad_value: What to pad with. For strings, 0 means `""`.

    Shapes:
        Ragged or padded `[rows, steps, ...]`, of any dtype, gives `[rows, length, ...]`. Nested
        rows keep their outer levels ragged.

    >>> tfops.layers.ToPadded()(tf.ragged.constant([[4, 1], [], [2]])).numpy().tolist()
    [[4, 1], [0, 0], [2, 0]]
    """

    _arguments = ("length", "pad_value")
    _makes_mask = True

    def __init__(
        self, length: int | None = None, *, pad_value: float | str = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if length is not None:
            length = checks.integer("length", length, 1, checks.MAX_STEPS)
        self.length, self._pads_to_longest = length, length is None
        self.pad_value = pad_value.item() if isinstance(pad_value, np.generic) else pad_value
        if not isinstance(self.pad_value, int | float | str):
            raise TypeError(
                f"`pad_value` must be a number or a string. Received: pad_value={pad_value!r}"
            )

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        real = _real_steps(self, rows)
        padded = pad_rows(rows.flat_values, real, self._fill(rows.dtype))
        return with_mask(*(closed(with_innermost(rows, x, None)) for x in (padded, real)))

    def _can_keep_shapes(self) -> bool:
        return False  # the longest row sets the length, or must be checked against it

    def _fill(self, dtype: tf.DType) -> Any:
        value = self.pad_value
        if dtype == tf.string or isinstance(value, str):
            fits = dtype == tf.string and (isinstance(value, str) or value == 0)
        elif dtype.is_integer or dtype.is_bool:
            low, high = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
            fits = low <= value <= high and value == int(value)
        else:
            return float(value)
        if not fits:
            raise ValueError(
                f"`pad_value` must be a value of the input's dtype, {dtype.name}. "
                f"Received: pad_value={value!r}"
            )
        return value if dtype == tf.string else dtype.as_numpy_dtype(value)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        # Give a symbolic mask, without which `Attention` gets none. `call` masks real tensors.
        return PaddingMask(self.length, autocast=False)(inputs) if comes_later(inputs) else None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self.length, *step)


@register
class PaddingMask(RowLayer):
    """The mask of `ToPadded`, as a node of a Functional model. Saved models name this class."""

    _arguments = ("length",)
    _needs_mask = False  # ToPadded checks it

    def __init__(self, length: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.length, self._pads_to_longest = length, length is None

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        return closed(with_innermost(rows, _real_steps(self, rows), None))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*split_shape(input_shape)[0][:-1], self.length)

    def _can_keep_shapes(self) -> bool:
        return False

    def _output_dtype(self, first: keras.KerasTensor) -> str:
        return "bool"


def _real_steps(layer: ToPadded | PaddingMask, rows: tf.RaggedTensor) -> tf.Tensor:
    """`tfops.jit` rounds the padded length up, but only if nothing can tell."""
    if layer.length or not in_jit() or padding_goes_unread(outermost(layer), layer):
        return padding_mask(rows, layer.length, least=1)
    known = longest_of(innermost_splits(rows))
    if known is None or (longest := known(True)) is None:
        raise ValueError(
            f"Under `tfops.jit`, `{layer.name}` must have a `length` for rows that were masked or "
            "nested on the way; or else put the layer that follows it in `OnPadded`. "
            "Received: length=None"
        )
    return padding_mask(rows, least=1, longest=longest)
