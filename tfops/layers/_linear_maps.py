"""A weight as the linear map whose norm is taken: a matrix, or a convolution on a whole input."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfops import raw
from tfops.layers._base import KernelLayer
from tfops.layers._kernels import DEPTHWISE, TRANSPOSED, Kernel
from tfops.raw import _power_iteration
from tfops.raw._kernel import accumulator

SEPARABLE = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
CONVOLUTIONS = (
    *(keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D),
    *TRANSPOSED,
    *DEPTHWISE,
    *SEPARABLE,
)


class LinearMap(Protocol):
    """`u` lies among the map's outputs and `v` among its inputs."""

    kernel: Kernel
    sizes: tuple[int, int]

    def track(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, times: int, eps: float) -> Any:
        """`_power_iteration.track` on this map."""

    def normalise(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> tuple[Any, Any]:
        """`weight / sigma` and `sigma`, differentiable in the weight."""


class MatrixMap:
    """The weight as a matrix from its other axes to its output `axes`."""

    def __init__(self, kernel: Kernel, axes: Sequence[int]) -> None:
        self.kernel, shape = kernel, tuple(kernel.variable.shape)
        self._order = [axis for axis in range(len(shape)) if axis not in axes] + sorted(axes)
        outputs = math.prod(shape[axis] for axis in axes)
        self.sizes = (outputs, math.prod(shape) // outputs)

    def track(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, times: int, eps: float) -> Any:
        return _power_iteration.track_matrix(self._matrix(weight), u, v, times=times, eps=eps)

    def normalise(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> tuple[Any, Any]:
        result = raw.spectral_norm(self._matrix(weight), u, v, dim=1, power_iters=0)
        moved = tf.reshape(result.weight, [weight.shape[axis] for axis in self._order])
        inverse = [self._order.index(axis) for axis in range(len(self._order))]
        return tf.transpose(moved, inverse), result.sigma

    def _matrix(self, weight: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(weight, self._order), self.sizes[::-1])


class ConvolutionMap:
    """A convolution, without bias or activation, on one input of the size it was built for.

    A separable convolution is one map, which its pointwise kernel scales.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, layer = kernel, kernel.owner
        self.input_shape = (1, *layer.get_build_config()["input_shape"][1:])
        if None in self.input_shape:
            raise ValueError(
                "`operator_norm=True` needs a fixed input size. "
                f"Received: shape {(None, *self.input_shape[1:])} for the layer `{layer.name}`"
            )
        output_shape = layer.compute_output_shape(self.input_shape)
        self.sizes = (math.prod(output_shape), math.prod(self.input_shape))
        self._traced = tf.function(self._track, autograph=False)

    def track(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor, times: int, eps: float) -> Any:
        arguments = ([tf.stop_gradient(w) for w in self._weights(weight)], u, v, times, eps)
        # Always a graph, whatever `run_functions_eagerly` says, since `tf.gradients` needs one.
        return self._traced.get_concrete_function(*arguments)(*arguments)

    def _track(self, weights: Any, u: tf.Tensor, v: tf.Tensor, times: int, eps: float) -> Any:
        def adjoint(u: tf.Tensor) -> tf.Tensor:
            # A tape wouldn't do: in a variable's initializer, all tapes are paused.
            point = tf.zeros(self.sizes[1], u.dtype)
            return tf.gradients(self._apply(weights, point), point, u)[0]

        return _power_iteration.track(lambda v: self._apply(weights, v), adjoint, u, v, times, eps)

    def normalise(self, weight: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> tuple[Any, Any]:
        weights = self._weights(weight)
        sigma = tf.reduce_sum(u * self._apply(weights, v))
        return tf.cast(weights[0] / _power_iteration.or_one(sigma), weight.dtype), sigma

    def _weights(self, weight: tf.Tensor) -> list[tf.Tensor]:
        layer = self.kernel.owner
        weights = [weight, layer.depthwise_kernel] if isinstance(layer, SEPARABLE) else [weight]
        return [tf.cast(tf.convert_to_tensor(w), accumulator(weight.dtype)) for w in weights]

    def _apply(self, weights: list[tf.Tensor], v: tf.Tensor) -> tf.Tensor:
        layer, x = self.kernel.owner, tf.reshape(v, self.input_shape)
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
            y = keras.ops.conv_transpose(
                x, *weights, output_padding=layer.output_padding, **options
            )
        elif isinstance(layer, SEPARABLE):
            y = keras.ops.separable_conv(x, weights[1], weights[0], **options)
        elif isinstance(layer, DEPTHWISE):
            y = keras.ops.depthwise_conv(x, *weights, **options)
        else:
            y = keras.ops.conv(x, *weights, **options)
        return tf.reshape(y, [self.sizes[0]])


def linear_maps(
    kernels: Sequence[Kernel], axis: tuple[int, ...] | None, operator_norm: bool
) -> list[LinearMap]:
    maps: list[LinearMap] = []
    for kernel in kernels:
        layer, rank = kernel.owner, len(kernel.variable.shape)
        if operator_norm and isinstance(layer, CONVOLUTIONS):
            pointwise = any(k.owner is layer and k is not kernel for k in kernels)
            if kernel.variable.name != "depthwise_kernel":
                maps.append(ConvolutionMap(kernel))
            elif not pointwise:
                raise ValueError(
                    "`operator_norm=True` scales a separable convolution by its pointwise kernel, "
                    "which `weight_names` must include. Received: only `depthwise_kernel`"
                )
            continue
        if operator_norm and (isinstance(layer, KernelLayer) or hasattr(layer, "kernel_size")):
            raise ValueError(
                "`operator_norm=True` needs one of Keras's plain convolutions, on inputs of a "
                f"fixed size. Received: the {type(layer).__name__} `{layer.name}`"
            )
        axes = kernel.output_axes() if axis is None else axis
        if any(not -rank <= a < rank for a in axes) or len({a % rank for a in axes}) != len(axes):
            raise ValueError(
                f"`axis` must name distinct axes of each weight. Received: axis={axis} for "
                f"`{'/'.join(kernel.path)}` of shape {tuple(kernel.variable.shape)}"
            )
        maps.append(MatrixMap(kernel, [a % rank for a in axes]))
    return maps
