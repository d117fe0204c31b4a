"""A softmax or a sigmoid leaves its input on its result, where a cross-entropy looks for it.

Without that, the loss clips the probabilities, and a step that is very wrong gets no gradient.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def logits_of(x: Any) -> Any:
    """The logits of `x`, in its own form, or None."""
    logits = getattr(x, "_keras_logits", None)
    if logits is None and isinstance(x, tf.RaggedTensor):
        flat = logits_of(x.flat_values)
        return None if flat is None else x.with_flat_values(flat)
    return logits


def set_logits(y: Any, logits: Any) -> None:
    getattr(y, "flat_values", y)._keras_logits = getattr(logits, "flat_values", logits)


def with_logits(move: Callable[[Any], Any], x: Any) -> Any:
    """`move(x)`, for a function that only moves or casts values. The logits move with them."""
    y, logits = move(x), logits_of(x)
    if logits is not None and y is not x:
        set_logits(y, move(logits))
    return y
