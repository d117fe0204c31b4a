"""Reading and passing on masks where Keras doesn't."""

import inspect
from typing import Any

import keras


class _MaskReader(keras.Layer):
    """A layer that reads a tensor's mask. Keras has no other public way to do that."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return mask

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None


def mask_of(x: Any) -> Any:
    return _MaskReader(name="mask_reader", autocast=False)(x)


class _MaskWriter(keras.Layer):
    """A layer that sets a tensor's mask, by returning it from `compute_mask`."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return inputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self.given


def with_mask(x: Any, mask: Any) -> Any:
    """Give the fresh tensor `x` a mask."""
    writer = _MaskWriter(name="mask_writer", autocast=False)
    writer.given = mask
    return writer(x)


def masks_of(inputs: Any, masks: Any) -> list[Any]:
    """The mask of each of a layer's inputs, from the `masks` passed to its `call`.

    A Functional model replays the masks that it was built with. Where a layer has a mask only for
    real tensors, that is `[None, None]`, which hides the one on the tensor.
    """
    inputs = keras.tree.flatten(inputs)
    if masks is None:
        return [None] * len(inputs)
    given = (keras.tree.flatten(masks) + [None] * len(inputs))[: len(inputs)]
    return [
        mask_of(x) if mask is None and not comes_later(x) else mask
        for x, mask in zip(inputs, given, strict=True)
    ]


def mask_keywords(signature: inspect.Signature) -> dict[str, str]:
    """For each parameter of a `call`, the parameter that takes its mask, if it has one.

    Keras itself fills in `mask` only when there is one tensor argument, so an LSTM that is given an
    `initial_state` gets none.
    """
    names = list(signature.parameters)
    keywords = {name: f"{name}_mask" for name in names if f"{name}_mask" in names}
    return {names[0]: "mask", **keywords} if "mask" in names else keywords


def fit_masks(layer: keras.Layer, arguments: dict[str, Any]) -> None:
    """Keras 3.9's Attention lays the values' mask along the wrong axes, unless it is causal."""
    if isinstance(layer, keras.layers.Attention) and not arguments.get("use_causal_mask"):
        query, value, *key = arguments.get("mask") or (None, None)
        if value is not None:
            arguments["mask"] = [query, value[:, None], *key]


def comes_later(x: Any) -> bool:
    """Whether a mask made from `x` can be left out for now, since `x` is symbolic.

    With no symbolic mask, later layers take theirs from the real tensor when it arrives.
    """
    return isinstance(x, keras.KerasTensor)
