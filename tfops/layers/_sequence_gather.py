"""Picking steps of each row by index, as a layer."""

from typing import Any

import tensorflow as tf

from tfops import raw
from tfops._keras.base import register
from tfops._keras.step_layer import PairLayer


@register
class SequenceGather(PairLayer):
    """Called on `[x, indices]`: step `j` of each row is step `indices[j]` of that row of `x`.

    It puts words on the leaves of a tree. An index of -1 gives zeros, and any other outside its row
    is an error. Indices count the real steps, so masked ones are skipped.

    Shapes:
        `[rows, steps, ...]` and integers `[rows, picks]`, each ragged or padded, give
        `[rows, picks, ...]` in the form of `indices`, with their mask.

    >>> words, leaves = tf.ragged.constant([[5, 6], [7]]), tf.ragged.constant([[-1, 0, 1], [0]])
    >>> tfops.layers.SequenceGather()([words, leaves]).to_list()
    [[0, 5, 6], [7]]
    """

    _call_form = "[x, indices]"

    def _compute(self, rows: tf.RaggedTensor, x: Any = None) -> tf.RaggedTensor:
        return raw.sequence_gather(x, rows)
