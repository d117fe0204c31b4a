"""The weights of a layer that SpectralNorm wraps, and the linear map that each one is."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfops import raw
from tfops._keras.filter_layer import FilterLayer
from tfops._keras.private import is_lora_factor, lora_factors, with_lora_update
from tfops._keras.sublayers import built_shape, own_weights, walk
from tfops._keras.wrapper import Proxy

TRANSPOSED = (
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
)
DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
SEPARABLE = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
CONVOLUTIONS = (
    *(keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D),
    *TRANSPOSED,
    *DEPTHWISE,
    *SEPARABLE,
)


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
        return with_lora_update(self.owner, self.variable)

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The values of variables that make the owner compute with `value`."""
        second_factor = lora_factors(self.owner, self.variable)[1:]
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
        if id(weight) not in taken and len(weight.shape) >= 2 and not is_lora_factor(owner, weight)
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


# A weight as the linear map whose norm is taken: a matrix, or a convolution on a whole input.


class LinearMap(Protocol):
    """`u` lies among the map's outputs and `v` among its inputs."""

    target: Target
    sizes: tuple[int, int]
    sigma_shape: tuple[int, ...]

    def normalise(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, **options: Any) -> Any:
        """The result of the raw op, with `weight` as the target's value."""

    def per_weight(self, sigmas: tf.Tensor) -> tf.Tensor:
        """A value for each sigma, laid out to multiply the entries of the weight that it scales."""


class MatrixMap:
    """The weight as a matrix from its other axes to its output `axes`."""

    def __init__(self, target: Target, axes: Sequence[int], groups: int) -> None:
        self.target, self._axes, self._groups = target, axes, groups
        shape = tuple(target.variable.shape)
        outputs = math.prod(shape[axis] for axis in axes)
        self.sizes = (outputs, groups * math.prod(shape) // outputs)
        self.sigma_shape: tuple[int, ...] = (groups,) if groups > 1 else ()

    def normalise(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, **options: Any) -> Any:
        return raw.spectral_norm(weight, u, v, dim=self._axes, groups=self._groups, **options)

    def per_weight(self, sigmas: tf.Tensor) -> tf.Tensor:
        if self._groups == 1:
            return sigmas
        shape = [n if i in self._axes else 1 for i, n in enumerate(self.target.variable.shape)]
        outputs = tf.tile(tf.reshape(sigmas, [-1, 1]), [1, self.sizes[0] // self._groups])
        return tf.reshape(outputs, shape)


class ConvolutionMap:
    """A convolution, without bias or activation, on one input of the size it was built for.

    A separable convolution is one map, which its pointwise kernel scales.
    """

    sigma_shape: tuple[int, ...] = ()

    def __init__(self, target: Target) -> None:
        self.target, layer = target, target.owner
        self.input_shape = (1, *built_shape(layer)[1:])
        if None in self.input_shape:
            raise ValueError(
                "`operator_norm=True` needs a fixed input size. "
                f"Received: shape {(None, *self.input_shape[1:])} for the layer `{layer.name}`"
            )
        output_shape = layer.compute_output_shape(self.input_shape)
        self.sizes = (math.prod(output_shape), math.prod(self.input_shape))
        self._traced = tf.function(self._normalise, autograph=False)

    def normalise(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, **options: Any) -> Any:
        layer = self.target.owner
        fixed = (
            [tf.convert_to_tensor(layer.depthwise_kernel)] if isinstance(layer, SEPARABLE) else []
        )
        arguments = (weight, u, v, *fixed)
        # Always a graph, whatever `run_functions_eagerly` says: the adjoint of an eager operator
        # needs a tape, and in a variable's initializer all tapes are paused.
        return self._traced.get_concrete_function(*arguments, **options)(*arguments, **options)

    def per_weight(self, sigmas: tf.Tensor) -> tf.Tensor:
        return sigmas

    def _normalise(
        self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, *fixed: tf.Tensor, **options: Any
    ) -> Any:
        operator = functools.partial(self._apply, [tf.cast(x, u.dtype) for x in fixed])
        return raw.operator_norm(weight, u, v, operator, **options)

    def _apply(self, depthwise: list[tf.Tensor], weight: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        layer, x = self.target.owner, tf.reshape(v, self.input_shape)
        options = {
            "strides": layer.strides,
            "padding": layer.padding,
            "data_format": layer.data_format,
            "dilation_rate": layer.dilation_rate,
        }
        if layer.padding == "causal":
            padding = [[0, 0], [0, 0], [0, 0]]
            axis = 1 if layer.data_format == "channels_last" else 2
            padding[axis][0] = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
            x, options["padding"] = tf.pad(x, padding), "valid"
        if isinstance(layer, TRANSPOSED):
            y = keras.ops.conv_transpose(x, weight, output_padding=layer.output_padding, **options)
        elif isinstance(layer, SEPARABLE):
            y = keras.ops.separable_conv(x, *depthwise, weight, **options)
        elif isinstance(layer, DEPTHWISE):
            y = keras.ops.depthwise_conv(x, weight, **options)
        else:
            y = keras.ops.conv(x, weight, **options)
        return tf.reshape(y, [self.sizes[0]])


def linear_maps(
    targets: Sequence[Target], axis: tuple[int, ...] | None, operator_norm: bool, per_group: bool
) -> list[LinearMap]:
    maps: list[LinearMap] = []
    for target in targets:
        layer, rank = target.owner, len(target.variable.shape)
        groups = target.groups() if per_group else 1
        if groups > 1 and (operator_norm or axis is not None):
            raise ValueError(
                "`per_group=True` needs `operator_norm` and `axis` at their defaults. Received: "
                f"operator_norm={operator_norm}, axis={axis} for the grouped layer `{layer.name}`"
            )
        if operator_norm and isinstance(layer, CONVOLUTIONS):
            pointwise = any(k.owner is layer and k is not target for k in targets)
            if target.variable.name != "depthwise_kernel":
                maps.append(ConvolutionMap(target))
            elif not pointwise:
                raise ValueError(
                    "`operator_norm=True` scales a separable convolution by its pointwise kernel, "
                    "which `weight_names` must include. Received: only `depthwise_kernel`"
                )
            continue
        if operator_norm and (isinstance(layer, FilterLayer) or hasattr(layer, "kernel_size")):
            raise ValueError(
                "`operator_norm=True` needs one of Keras's plain convolutions, on inputs of a "
                f"fixed size. Received: the {type(layer).__name__} `{layer.name}`"
            )
        axes = target.output_axes() if axis is None else axis
        if any(not -rank <= a < rank for a in axes) or len({a % rank for a in axes}) != len(axes):
            raise ValueError(
                f"`axis` must name distinct axes of each weight. Received: axis={axis} for "
                f"`{'/'.join(target.path)}` of shape {tuple(target.variable.shape)}"
            )
        maps.append(MatrixMap(target, [a % rank for a in axes], groups))
    return maps
