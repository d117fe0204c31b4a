"""Finding which outputs of a layer still have the steps of its first argument.

Real tensors can't tell, since some other axis may happen to be as long. So the layer is called
symbolically, with the steps at other lengths.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

LENGTH, OTHER = 13, 11


def outputs_with_steps(call: Callable[[int | None, int | None], Any]) -> list[bool]:
    """`call(first, others)` gives the symbolic outputs for those lengths of the arguments."""

    def second_axes(first: int | None, others: int | None) -> list[Any]:
        shapes = (y.shape for y in keras.tree.flatten(call(first, others)))
        return [shape[1] if len(shape) > 1 else 0 for shape in shapes]

    varying = [n is None for n in second_axes(None, None)]
    for others in (OTHER, LENGTH) if any(varying) else ():
        try:
            found = second_axes(LENGTH, others)
        except (ValueError, tf.errors.InvalidArgumentError):
            continue  # the layer wants equal lengths, or longer rows
        return [varies and n in (LENGTH, None) for varies, n in zip(varying, found, strict=True)]
    return varying
