"""Finding which outputs of a layer still have the steps of its first argument.

Real tensors can't tell, since some other axis may happen to be as long. So the layer is called
symbolically, with the steps at other lengths.
"""

import enum
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

LENGTH, OTHER = 13, 101


class Axis(enum.Enum):
    """What the second axis of an output is."""

    FIXED = "there is none, or it has a fixed size"
    STEPS = "the steps of the first argument"
    OTHER_STEPS = "those of another"
    NEW_STEPS = "some other number of steps"


def second_axes(call: Callable[[int | None, int | None], Any]) -> list[Axis]:
    """`call(first, others)` gives the symbolic outputs for those lengths of the arguments."""

    def sizes(first: int | None, others: int | None) -> list[Any]:
        shapes = (y.shape for y in keras.tree.flatten(call(first, others)))
        return [shape[1] if len(shape) > 1 else 0 for shape in shapes]

    varying = [n is None for n in sizes(None, None)]
    found: list[Any] = [None] * len(varying)
    for others in (OTHER, LENGTH) if any(varying) else ():
        try:
            found = sizes(LENGTH, others)
            break
        except (ValueError, tf.errors.InvalidArgumentError):
            continue  # the layer wants equal lengths, or longer rows
    kinds = {None: Axis.STEPS, LENGTH: Axis.STEPS, OTHER: Axis.OTHER_STEPS}
    return [
        kinds.get(n, Axis.NEW_STEPS) if varies else Axis.FIXED
        for varies, n in zip(varying, found, strict=True)
    ]
