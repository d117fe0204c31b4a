"""Adding zeros at the ends of ragged or masked sequences, or cropping them, as layers."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.shapes import Shape, split_shape
from tfops._keras.step_layer import WindowLayer
from tfops.raw._sequence_pad import Ends, check_ends, with_ends


class _EndsLayer(WindowLayer):
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self._output_steps(outer[-1]), *step)


@register
class SequencePad(_EndsLayer):
    """`ZeroPadding1D` applied to each row alone, an empty row included.

    The zeros are real steps: later layers read them.

    Args:
        padding: The number of zeros at each end, or the pair `(before, after)`.

    Shapes:
        Ragged, nested or padded `[rows, steps, ...]`, of any dtype, gives
        `[rows, before + steps + after, ...]`. In a padded batch, the real steps move to the front.

    >>> tfops.layers.SequencePad((0, 2))(tf.ragged.constant([[4, 1], []])).to_list()
    [[4, 1, 0, 0], [0, 0]]
    """

    _arguments = ("padding",)

    def __init__(self, padding: int | tuple[int, int] = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding = check_ends("padding", padding)
        self._window = Ends(*self.padding)

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return raw.sequence_pad(rows, self.padding)


@register
class SequenceCrop(_EndsLayer):
    """`Cropping1D` applied to each row alone, for `remove_padding`. A short row becomes empty."""

    _arguments = ("cropping",)

    def __init__(self, cropping: int | tuple[int, int] = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping = check_ends("cropping", cropping)
        self._window = Ends(-self.cropping[0], -self.cropping[1])

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return with_ends(rows, self._window)
