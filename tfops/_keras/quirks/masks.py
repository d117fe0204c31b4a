"""Reading masks where Keras doesn't hand them over."""

from typing import Any

import keras


class _MaskReader(keras.Layer):
    """Keras hands a tensor's mask to layers, and has no other public way to read it."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return mask

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None


def mask_of(x: Any) -> Any:
    return _MaskReader(name="mask_reader", autocast=False)(x)


def first_mask(first_input: Any, masks: Any) -> Any:
    """The mask of the first of a layer's inputs, from the `masks` passed to its `call`.

    A Functional model replays the masks that it was built with. Where a layer has a mask only for
    real tensors, that is `[None, None]`, which hides the one on the tensor.
    """
    if masks is None:
        return None
    mask = keras.tree.flatten(masks)[0]
    return mask_of(first_input) if mask is None else mask


def comes_later(x: Any) -> bool:
    """Whether a mask made from `x` can be left out for now, since `x` is symbolic.

    With no symbolic mask, later layers take theirs from the real tensor when it arrives.
    """
    return isinstance(x, keras.KerasTensor)
