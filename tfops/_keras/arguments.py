"""The arguments that a wrapper was called with, to be changed and passed on to its layer."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import keras

from tfops._keras.quirks.copying import is_plain_graph
from tfops._keras.quirks.history import in_order
from tfops._keras.quirks.masks import fit_masks, mask_keywords, masks_of
from tfops._keras.quirks.patches import passing_masks
from tfops._keras.quirks.signatures import takes_training
from tfops._keras.shapes import is_ragged, is_tensor
from tfops._keras.sources import ATTENTION
from tfops._keras.wrapper import unwrapped


def _has_tensor(x: Any) -> bool:
    return any(map(is_tensor, keras.tree.flatten(x)))


class Arguments:
    """A call of `wrapper`, which has the signature of its layer. The masks are held apart."""

    def __init__(self, wrapper: keras.Layer, args: Any, kwargs: dict[str, Any]) -> None:
        self._layer, self._signature = wrapper.layer, inspect.signature(wrapper.call)
        self._values = dict(self._signature.bind(*args, **kwargs).arguments)
        self._keywords = mask_keywords(self._signature)
        self._masks = {name: self._values.pop(key, None) for name, key in self._keywords.items()}
        self.training = self._values.get("training")
        if not takes_training(self._layer):
            self._values.pop("training", None)
        self.tensors = list(filter(is_tensor, keras.tree.flatten(list(self._values.values()))))
        if not self.tensors:
            raise ValueError(f"`{wrapper.name}` must be called on a tensor. Received: {args}")
        self.first = self.tensors[0]

    def mask(self, x: Any) -> Any:
        """The mask that was passed for the tensor `x`, or else its own."""
        for name, masks in self._masks.items():
            tensors = keras.tree.flatten(self._values.get(name))
            for y, mask in zip(tensors, keras.tree.flatten(masks), strict=False):
                if y is x and mask is not None:
                    return mask
        return masks_of(x, [None])[0]

    def named(self, name: str) -> list[Any]:
        """The tensors of one argument."""
        return list(filter(is_tensor, keras.tree.flatten(self._values.get(name))))

    def for_graph(self) -> list[Any] | None:
        """The tensors in the order of the layer's inputs, if it only runs a graph on them."""
        values = [x for name, x in self._values.items() if name != "training"]
        plain = is_plain_graph(self._layer) and in_order(self._layer, values)
        return self.tensors if plain else None

    def key_and_value(self) -> tuple[Any, Any] | None:
        """For one of Keras's attention layers that was given both."""
        if not isinstance(unwrapped(self._layer), ATTENTION):
            return None
        both = self.named("inputs")[:0:-1] or self.named("key") + self.named("value")
        return (both[0], both[1]) if len(both) == 2 and both[0] is not both[1] else None

    def describe(self) -> str:
        """All that can decide the shapes of the outputs, other than the sizes of the inputs."""

        def kind(x: Any) -> Any:
            return (len(x.shape), is_ragged(x), x is self.first) if is_tensor(x) else x

        return repr(keras.tree.map_structure(kind, {**self._values, "training": None}))

    def call(self, convert: Callable[[Any], Any], mask_of: Callable[[Any], Any]) -> Any:
        """Call the layer with `convert(x)` and `mask_of(x)` for each tensor and its mask."""
        values = {
            name: keras.tree.map_structure(lambda x: convert(x) if is_tensor(x) else x, value)
            for name, value in self._values.items()
        }
        for name, key in self._keywords.items():
            masks = keras.tree.map_structure(mask_of, self._values.get(name))
            if any(mask is not None for mask in keras.tree.flatten(masks)):
                values[key] = masks
        fit_masks(self._layer, values)
        bound = inspect.BoundArguments(self._signature, values)
        # Keras accepts only tensors as positional arguments, so pass the rest by name.
        args = list(itertools.takewhile(_has_tensor, bound.args))
        named = dict(list(zip(self._signature.parameters, bound.args, strict=False))[len(args) :])
        with passing_masks(self._layer):
            return self._layer(*args, **named, **bound.kwargs)
