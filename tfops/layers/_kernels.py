"""Finding the weights of a layer that spectral normalisation applies to."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfops.layers._sublayers import own_weights, walk
from tfops.layers._tree_conv import TreeConv

TRANSPOSED = (
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
)
DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)


class Normalising(keras.Layer):
    """A layer that looks after the norms of its own sublayers, which a search leaves alone."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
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
        value = tf.convert_to_tensor(self.variable)
        if lora := self._lora():
            # The owner's own sum is rounded to its compute dtype, in which a small weight vanishes.
            scale = getattr(self.owner, "lora_alpha", self.owner.lora_rank) / self.owner.lora_rank
            a, b = (tf.cast(tf.convert_to_tensor(factor), value.dtype) for factor in lora)
            value += scale * tf.matmul(a, b)
        return value

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The values of variables that make the owner compute with `value`."""
        return [(self.variable, value)] + [
            (b, tf.zeros(b.shape, b.dtype)) for b in self._lora()[1:]
        ]

    def output_axes(self) -> tuple[int, ...]:
        rank = len(self.variable.shape)
        if isinstance(self.owner, keras.layers.EinsumDense):
            operands, result = self.owner.equation.split("->")
            letters = operands.split(",")[1]
            return tuple(axis for axis, letter in enumerate(letters) if letter in result)
        if isinstance(self.owner, TreeConv):
            return tuple(range(2, rank))
        if isinstance(self.owner, DEPTHWISE) or self.variable.name == "depthwise_kernel":
            return (rank - 2, rank - 1)
        return (rank - 2,) if isinstance(self.owner, TRANSPOSED) else (rank - 1,)

    def _lora(self) -> list[keras.Variable]:
        names = [f"lora_{self.variable.name}_{factor}" for factor in "ab"]
        return [getattr(self.owner, name) for name in names if hasattr(self.owner, name)]


def find_kernels(layer: keras.Layer, names: Sequence[str] | None) -> list[Kernel]:
    """The weights with these `names`, or else every kernel and embedding table."""
    layers = list(walk(layer))
    taken = {id(w) for _, x in layers if isinstance(x, Normalising) for w in x.weights}
    found = {
        id(weight): Kernel(owner, weight, (*path, weight.name))
        for path, owner in layers
        for weight in own_weights(owner)
        if id(weight) not in taken and len(weight.shape) >= 2 and "lora_" not in weight.name
    }.values()
    if names is None:
        return [k for k in found if k.variable.name.endswith(("kernel", "embeddings"))]
    return [kernel for kernel in found if any(map(kernel.answers_to, names))]


def short_names(kernels: Sequence[Kernel]) -> list[str]:
    """For each kernel, the shortest end of its path that no other has."""

    def shortest(kernel: Kernel) -> str:
        ends = ["/".join(kernel.path[start:]) for start in reversed(range(len(kernel.path)))]
        return next((x for x in ends if sum(k.answers_to(x) for k in kernels) == 1), ends[-1])

    return [shortest(kernel) for kernel in kernels]


def check_not_quantised(layer: Any) -> None:
    if layer.quantization_mode is not None:
        raise ValueError(
            "SpectralNorm needs float weights: call `remove_spectral_norm` first, then quantise. "
            f"Received: the layer `{layer.name}`, quantised to {layer.quantization_mode}"
        )
