"""The ragged form of each of Keras's four convolutions."""

import functools
from typing import Any

import keras
from keras import layers

from tfops._remove_padding.port import Port, Use, refuse
from tfops.layers import SequenceConv, SequenceConvTranspose
from tfops.layers._sequence_pad import SequenceCrop

_KINDS = ("initializer", "regularizer", "constraint")
_WINDOW = ("kernel_size", "strides", "padding", "dilation_rate")
_OUTPUT = ("activation", "use_bias", *(f"bias_{kind}" for kind in _KINDS))


def convert(use: Use, port: Port) -> Any:
    layer = use.operation
    if layer.kernel_size != (1,):
        port.reads_along(layer)

    def make() -> list[keras.Layer]:
        port.replaces(layer)
        return MAKERS[type(layer)](layer, port, use.x.shape[-1])

    return functools.reduce(lambda x, part: part(x), port.once(id(layer), make), use.x)


def _options(layer: keras.Layer, port: Port, names: Any, kernel: str = "kernel") -> dict[str, Any]:
    """Those of the layer's arguments, and what belongs to its weight `kernel`."""
    config = port.arguments(layer)
    own = {f"kernel_{kind}": config[f"{kernel}_{kind}"] for kind in _KINDS}
    return {name: config[name] for name in names} | own


def _filled(new: keras.Layer, features: int, kernel: Any, bias: Any) -> keras.Layer:
    new.build((None, None, features))
    for weight, old in [(new.kernel, kernel), (new.bias, bias)][: 1 + (bias is not None)]:
        weight.assign(keras.ops.reshape(old, weight.shape))
        weight.trainable = old.trainable
    return new


def _plain(layer: layers.Conv1D, port: Port, features: int) -> list[keras.Layer]:
    options = _options(layer, port, ("filters", "groups", *_WINDOW, *_OUTPUT))
    return [
        _filled(SequenceConv(**options, **port.like(layer)), features, layer.kernel, layer.bias)
    ]


def _depthwise(layer: Any, port: Port, features: int) -> list[keras.Layer]:
    """A separable convolution is a depthwise one, and then one of size 1."""
    constraint, separable = layer.depthwise_constraint, isinstance(layer, layers.SeparableConv1D)
    if getattr(constraint, "axis", 0) not in (0, [0], (0,)):
        refuse(layer, "Its depthwise constraint must work along axis 0.")
    options = _options(layer, port, _WINDOW if separable else _WINDOW + _OUTPUT, "depthwise")
    width = features * layer.depth_multiplier
    if not separable:
        new = SequenceConv(width, groups=features, **options, **port.like(layer))
        return [_filled(new, features, layer.kernel, layer.bias)]
    options |= port.like(layer, "depthwise")
    first = SequenceConv(width, groups=features, use_bias=False, **options)
    options = _options(layer, port, ("filters", *_OUTPUT), "pointwise") | port.like(layer)
    second = SequenceConv(kernel_size=1, **options)
    return [
        _filled(first, features, layer.depthwise_kernel, None),
        _filled(second, width, layer.pointwise_kernel, layer.bias),
    ]


def _transposed(layer: layers.Conv1DTranspose, port: Port, features: int) -> list[keras.Layer]:
    """The full result has `(n - 1) * stride + span` steps. Each padding keeps a run of those."""
    names = ("filters", "kernel_size", "strides", "dilation_rate", *_OUTPUT)
    [size], [dilation] = layer.kernel_size, layer.dilation_rate
    span, [extra] = (size - 1) * dilation + 1, keras.tree.flatten(layer.output_padding)
    padding, more = layer.padding, 0
    if extra is not None:  # the run has `(n - 1) * stride + last` steps
        last = (span % 2 if layer.padding == "same" else span) + extra
        padding = max(span - last, 0) // 2
        more = last - span + 2 * padding  # which is -1 if the end loses more than the start
    options = _options(layer, port, names) | port.like(layer, "transpose" if more < 0 else "")
    new = SequenceConvTranspose(padding=padding, output_padding=max(more, 0), **options)
    cropping = [SequenceCrop((0, 1), **port.like(layer))] if more < 0 else []
    return [_filled(new, features, layer.kernel, layer.bias), *cropping]


MAKERS = {
    layers.Conv1D: _plain,
    layers.DepthwiseConv1D: _depthwise,
    layers.SeparableConv1D: _depthwise,
    layers.Conv1DTranspose: _transposed,
}
