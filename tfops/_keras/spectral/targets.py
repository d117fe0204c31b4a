"""Finding the weights of a layer that spectral normalisation applies to."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfops._keras.filter_layer import FilterLayer
from tfops._keras.quirks import lora
from tfops._keras.quirks.sublayers import own_weights, walk
from tfops._keras.wrapper import Proxy

TRANSPOSED = (
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
)
DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
SEPARABLE = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)


def _einsum_outputs(layer: keras.Layer, weight: keras.Variable) -> Sequence[int]:
    operands, result = layer.equation.split("->")
    return [axis for axis, letter in enumerate(operands.split(",")[1]) if letter in result]


# The output axes of a weight, by the first entry that its owner is an instance of.
_OUTPUT_AXES: dict[Any, Callable[[keras.Layer, keras.Variable], Sequence[int]]] = {
    keras.layers.EinsumDense: _einsum_outputs,
    # The last axis is for `padding_data`.
    FilterLayer: lambda layer, weight: layer._output_axes or range(2, weight.ndim) or [-1],
    DEPTHWISE: lambda *_: [-2, -1],
    TRANSPOSED: lambda *_: [-2],
    keras.Layer: lambda _, weight: [-2, -1] if weight.name == "depthwise_kernel" else [-1],
}


class Normalising(Proxy):
    """A layer that looks after the norms of its own sublayers, which a search leaves alone."""


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A weight, the layer that owns it, and the names of the sublayers on the way there."""

    owner: keras.Layer
    variable: keras.Variable
    path: tuple[str, ...]

    def answers_to(self, name: str) -> bool:
        parts = tuple(name.split("/"))
        return self.path[-len(parts) :] == parts

    def value(self) -> tf.Tensor:
        """The weight that the owner computes with, LoRA's update included."""
        check_not_quantised(self.owner)
        return lora.with_update(self.owner, self.variable)

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The values of variables that make the owner compute with `value`."""
        second_factor = lora.factors(self.owner, self.variable)[1:]
        return [(self.variable, value), *((b, tf.zeros(b.shape, b.dtype)) for b in second_factor)]

    def groups(self) -> int:
        """The number of groups of a grouped or depthwise convolution, or 1 for any other weight."""
        if isinstance(self.owner, DEPTHWISE) or self.variable.name == "depthwise_kernel":
            return self.variable.shape[-2]
        is_filter = self.variable.name == "kernel" and hasattr(self.owner, "kernel_size")
        return getattr(self.owner, "groups", 1) if is_filter else 1

    def output_axes(self) -> Sequence[int]:
        rule = next(x for kind, x in _OUTPUT_AXES.items() if isinstance(self.owner, kind))
        return rule(self.owner, self.variable)


def find_targets(layer: keras.Layer, names: Sequence[str] | None) -> list[Target]:
    """The weights with these `names`, or else every kernel and embedding table."""
    layers = list(walk(layer))
    taken = {id(w) for _, x in layers if isinstance(x, Normalising) for w in x.weights}
    found = {
        id(weight): Target(owner, weight, (*path, weight.name))
        for path, owner in layers
        for weight in own_weights(owner)
        if id(weight) not in taken and len(weight.shape) >= 2 and not lora.is_factor(owner, weight)
    }.values()
    if names is None:
        return [k for k in found if k.variable.name.endswith(("kernel", "embeddings"))]
    return [target for target in found if any(map(target.answers_to, names))]


def short_names(targets: Sequence[Target]) -> list[str]:
    """For each target, the shortest end of its path that no other has."""

    def shortest(target: Target) -> str:
        ends = ["/".join(target.path[start:]) for start in reversed(range(len(target.path)))]
        return next((x for x in ends if sum(k.answers_to(x) for k in targets) == 1), ends[-1])

    return [shortest(target) for target in targets]


def check_not_quantised(layer: Any) -> None:
    if layer.quantization_mode is not None:
        raise ValueError(
            "SpectralNorm needs float weights: call `remove_spectral_norm` first, then quantise. "
            f"Received: the layer `{layer.name}`, quantised to {layer.quantization_mode}"
        )
