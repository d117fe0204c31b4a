"""Repeating each step of ragged or masked sequences, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.step_layer import GrowingLayer, single
from tfops.raw._sequence_up_sampling import repeating


@register
class SequenceUpSampling(GrowingLayer):
    """`UpSampling1D` applied to each row alone.

    Called on `[x, like]`, it gives each row the length of `like`'s. A shorter length cuts the row's
    end, and a longer one adds zeros, at most `size - 1` of them.

    Args:
        size: How many times each step is repeated.

    Shapes:
        As for `SequenceConvTranspose`, on `x` or `[x, like]`, with steps of any shape and dtype.

    >>> tfops.layers.SequenceUpSampling()(tf.ragged.constant([[1, 2], [], [3]])).to_list()
    [[1, 1, 2, 2], [], [3, 3]]
    """

    _arguments = ("size",)

    def __init__(self, size: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._window = repeating(single(size))
        self.size = self._window.window.size

    def _grow(self, x: tf.RaggedTensor, like: tf.RaggedTensor | None) -> tf.RaggedTensor:
        return raw.sequence_up_sampling(x, self.size, like)
