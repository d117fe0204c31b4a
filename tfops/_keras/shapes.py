"""Reading the shapes of real and symbolic batches."""

from typing import Any

import keras
import tensorflow as tf

Shape = tuple[int | None, ...]


def is_tensor(x: Any) -> bool:
    """Whether `x` is a real or symbolic tensor, or an array."""
    return tf.is_tensor(x) or isinstance(x, keras.KerasTensor) or hasattr(x, "__array__")


def shapes_of(inputs: Any) -> Any:
    return keras.tree.map_structure(lambda x: tuple(x.shape), inputs)


def symbolic(x: Any) -> Any:
    """A `KerasTensor` like the tensor or array `x`. Anything else is returned as it is."""
    if not is_tensor(x):
        return x
    dtype = keras.backend.standardize_dtype(x.dtype)
    return keras.KerasTensor(tuple(x.shape), dtype, ragged=is_ragged(x))


def is_ragged(x: Any) -> bool:
    return isinstance(x, tf.RaggedTensor) or getattr(x, "ragged", False)


def last_open_axis(shape: Shape) -> int:
    """The last axis after the batch that has no fixed size, or 0. In a ragged batch, the steps."""
    return max((axis for axis, size in enumerate(shape) if size is None), default=0)


def split_shape(shape: Shape) -> tuple[Shape, Shape]:
    """The axes of the rows and steps, and those of one step."""
    first = max(last_open_axis(shape), 1) + 1
    return tuple(shape[:first]), tuple(shape[first:])


def is_nested(x: Any) -> bool:
    """Whether the symbolic batch `x` has ragged rows of rows."""
    return is_ragged(x) and last_open_axis(x.shape) > 1


def comes_later(x: Any) -> bool:
    """Whether a mask made from `x` can be left out for now, since `x` is symbolic.

    With no symbolic mask, later layers take theirs from the real tensor when it arrives.
    """
    return isinstance(x, keras.KerasTensor)
