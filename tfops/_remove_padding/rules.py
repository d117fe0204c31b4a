"""The ragged form of each of Keras's layers."""

import math
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from tfops import layers as ours
from tfops._keras.model_copy import copy_state
from tfops._keras.sources import ATTENTION
from tfops._keras.stepwise import activates_steps_alone
from tfops._keras.sublayers import walk
from tfops._keras.wrapper import unwrapped
from tfops._remove_padding import convolutions
from tfops._remove_padding.port import Port, Use, dtype_for, refuse
from tfops._remove_padding.stepwise import as_rows_of_one_step, directly, on_features, pooled
from tfops.layers._sequence_pad import SequenceCrop

Rule = Callable[[Use, Port], Any]
_RULES: dict[type, Rule] = dict.fromkeys(convolutions.MAKERS, convolutions.convert)
_OVER_STEPS = "It works along axis 1, which holds the steps. "
_OWN = (
    "tfops can't tell what it does. If it treats each step alone, list it in `per_step`. If it "
    "reads along a sequence, wrap it in `tfops.layers.OnPadded` in the original."
)
_POOL = "Pool the steps in its place, with `GlobalMaxPooling1D` or `tfops.layers.SequenceTopK`."
_ADVICE = {
    layers.Flatten: f"{_OVER_STEPS}{_POOL} If that axis is no sequence, leave it out of `inputs`.",
    layers.SpectralNormalization: "Use `tfops.layers.SpectralNorm` in the original.",
}


def convert(use: Use, port: Port) -> Any:
    layer = use.operation
    if id(layer) in port.vouched and type(layer) not in convolutions.MAKERS:
        return as_rows_of_one_step(use, port)
    if hasattr(unwrapped(layer), "_steps_position") or isinstance(layer, ours.OnPadded):
        return port.unchanged(layer)(*use.args, **use.kwargs)
    if getattr(layer, "data_format", None) == "channels_first":
        refuse(layer, 'The steps must be on axis 1, so use `data_format="channels_last"`.')
    activation = getattr(layer, "activation", keras.activations.linear)
    if type(layer) in _RULES and not (
        activates_steps_alone(activation) or id(layer) in port.vouched
    ):
        refuse(layer, "If its activation treats each step alone, list the layer in `per_step`.")
    if type(layer) not in _RULES:
        refuse(layer, _ADVICE.get(type(layer), _OWN))
    return _RULES[type(layer)](use, port)


def makes_steps(layer: Any) -> bool:
    """Whether `layer` turns each text into a sequence of ids."""
    if type(layer) is not layers.TextVectorization:
        return False
    config = layer.get_config()
    return config["output_mode"] == "int" and config["split"] is not None


def counts_places(operation: Any) -> bool:
    """Whether the operation's results may move if a step is taken out of a row."""
    name = type(operation).__name__
    windows = "1D" in name and not name.startswith(("Global", "Spatial"))
    return windows or name in ("Cumsum", "GetItem") or hasattr(operation, "_reads_rows")


def _rule(*kinds: type) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _identity(layer: keras.Layer) -> keras.Layer:
    return layers.Activation("linear", dtype=layer.dtype_policy)


def _instead(use: Use, port: Port, kind: type, *arguments: Any, **options: Any) -> Any:
    layer = use.operation
    new = port.once(id(layer), lambda: kind(*arguments, **options, **port.like(layer)))
    return new(use.x, **use.options)


# Layers that make steps, or masks.


@_rule(layers.TextVectorization)
def _text(use: Use, port: Port) -> Any:
    layer, config = use.operation, use.operation.get_config()
    if use.ragged:
        refuse(layer, "It must get one text for each row.")

    def make() -> keras.Layer:
        changes = {"ragged": True, "output_sequence_length": None, "vocabulary": None}
        new = type(layer).from_config(config | changes | {"name": port.name(layer)})
        new.set_vocabulary(layer.get_vocabulary(include_special_tokens=False))
        return new

    ids, most = port.once(id(layer), make)(use.x), config["output_sequence_length"]
    return ids if most is None else ids[:, :most]


@_rule(layers.Embedding)
def _embedding(use: Use, port: Port) -> Any:
    """The id 0 is padding only if something follows its mask. A convolution reads it as a step."""
    layer = use.operation
    followed = id(layer) in port.survey.followed
    if layer.activity_regularizer is not None or len(use.x.shape) > 2:
        y = directly(use, port, lambda: port.wrapped(layer))
    else:
        y = port.unchanged(layer)(use.x)
    if layer.mask_zero and not followed:
        port.copy(layer).mask_zero = port.copy(layer).supports_masking = False
    if followed and len(use.x.shape) == 2:
        return port.real_steps(layer, y)
    return y


@_rule(layers.Masking)
def _masking(use: Use, port: Port) -> Any:
    layer = use.operation
    if len(use.x.shape) != 3:
        refuse(layer, "It must get one vector for each step.")
    if id(layer) not in port.survey.followed and layer.mask_value == 0:
        return directly(use, port, lambda: _identity(layer))
    y = directly(use, port, lambda: port.wrapped(layer))
    return port.real_steps(layer, y)


# Layers that treat each step alone.


@_rule(layers.Identity, layers.ELU, layers.LeakyReLU, layers.ReLU)
@_rule(layers.GaussianDropout, layers.GaussianNoise)
@_rule(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum)
def _elementwise(use: Use, port: Port) -> Any:
    ranks = {len(x.shape) for x in use.tensors if id(x) in use.ragged}
    if len(ranks) > 1 and "mask" not in use.options:
        refuse(use.operation, "Its inputs that have steps must have as many axes as each other.")
    return directly(use, port, lambda: port.wrapped(use.operation))


@_rule(layers.ActivityRegularization)
def _regularised(use: Use, port: Port) -> Any:
    return directly(use, port, lambda: _identity(use.operation))


@_rule(layers.StringLookup, layers.IntegerLookup, layers.Hashing, layers.Discretization)
def _lookup(use: Use, port: Port) -> Any:
    if use.operation.output_mode != "int":
        refuse(use.operation, 'It must have `output_mode="int"`.')
    return port.unchanged(use.operation)(use.x)


@_rule(layers.Dense)
def _dense(use: Use, port: Port) -> Any:
    if len(use.x.shape) == 2:
        refuse(use.operation, f"{_OVER_STEPS}{_POOL}")
    return _elementwise(use, port)


@_rule(layers.Activation)
def _activation(use: Use, port: Port) -> Any:
    name = getattr(use.operation.activation, "__name__", "")
    if len(use.x.shape) > 2 or name not in ("softmax", "log_softmax", "sparsemax", "glu"):
        return _elementwise(use, port)
    if name != "softmax":
        refuse(use.operation, f"{_OVER_STEPS}Of those activations, only a softmax has such a form.")
    port.reads_along(use.operation)
    return _instead(use, port, ours.SequenceSoftmax)


@_rule(layers.Softmax)
def _softmax(use: Use, port: Port) -> Any:
    layer, rank = use.operation, len(use.x.shape)
    if on_features(layer.axis, rank) and "mask" not in use.options:
        return as_rows_of_one_step(use, port)
    if [axis % rank for axis in keras.tree.flatten(layer.axis)] != [1]:
        refuse(layer, "It must work along the steps alone, or along features with no `mask`.")
    port.reads_along(layer)
    return _instead(use, port, ours.SequenceSoftmax)


@_rule(layers.Concatenate, layers.LayerNormalization, layers.RMSNormalization)
@_rule(layers.UnitNormalization, layers.Normalization)
def _along_features(use: Use, port: Port) -> Any:
    layer, rank = use.operation, max(len(x.shape) for x in use.tensors)
    if isinstance(layer, layers.Concatenate) and not on_features(layer.axis, rank):
        refuse(layer, "It joins sequences end to end. Join them in your data, or pool each first.")
    if not on_features(layer.axis, rank):  # for a `Normalization`, None has become ()
        refuse(layer, f"{_OVER_STEPS}Give it an `axis` of features.")
    if keras.tree.flatten(layer.axis) == [-1] and not isinstance(layer, layers.Normalization):
        return _elementwise(use, port)
    return as_rows_of_one_step(use, port)


@_rule(layers.Rescaling)
def _rescaling(use: Use, port: Port) -> Any:
    layer = use.operation
    if (
        max(keras.ops.ndim(keras.ops.array(x)) for x in (layer.scale, layer.offset))
        > len(use.x.shape) - 2
    ):
        refuse(layer, "Its scale and offset must be the same for every step.")
    return _elementwise(use, port)


@_rule(layers.BatchNormalization)
def _batch_norm(use: Use, port: Port) -> Any:
    layer, rank = use.operation, len(use.x.shape)
    if not on_features(layer.axis, rank):
        refuse(layer, f"{_OVER_STEPS}Give it an `axis` of features.")
    port.reads_along(layer)
    changes = {"axis": layer.axis % rank - rank, "activity_regularizer": None}
    return directly(use, port, lambda: port.remade(layer, (None, *use.x.shape[2:]), **changes))


@_rule(layers.EinsumDense)
def _einsum(use: Use, port: Port) -> Any:
    layer, rank = use.operation, len(use.x.shape)
    given, kernel, result = re.split(",|->", layer.equation)
    if given.startswith("...") and len(given) - 3 <= rank - 2:
        return as_rows_of_one_step(use, port)
    step = given[1]
    if (
        given[:2] != result[:2]
        or step == "."
        or set(given[:2]) & set(kernel + (layer.bias_axes or ""))
    ):
        refuse(layer, "Its equation must keep the first two axes, and give them no weights.")
    changes = {
        "equation": layer.equation.replace(step, ""),
        "output_shape": layer.partial_output_shape[1:],
        "activity_regularizer": None,
    }
    return directly(use, port, lambda: port.remade(layer, (None, *use.x.shape[2:]), **changes))


@_rule(layers.PReLU)
def _prelu(use: Use, port: Port) -> Any:
    if 1 not in (use.operation.shared_axes or ()):
        refuse(use.operation, "It has a weight for each step. Give it `shared_axes=[1]`.")
    return as_rows_of_one_step(use, port)


@_rule(layers.Permute)
def _permute(use: Use, port: Port) -> Any:
    if use.operation.dims[0] != 1:
        refuse(use.operation, "The steps must stay on axis 1.")
    return as_rows_of_one_step(use, port)


@_rule(layers.Dot)
def _dot(use: Use, port: Port) -> Any:
    """Only the product of each step with one vector for its row keeps the steps apart."""
    layer, (a, b) = use.operation, use.tensors[:2]
    axes = [layer.axes] * 2 if isinstance(layer.axes, int) else layer.axes
    steps_first = id(a) in use.ragged and id(b) not in use.ragged
    if not (steps_first and (len(a.shape), len(b.shape)) == (3, 2) and axes[0] % 3 == 2):
        refuse(layer, "Write it with `Multiply` and `keras.ops.sum`, or use an attention layer.")
    b = ours.SequenceExpand(name=port.name(layer, "expand"), dtype=dtype_for(b))([b, a])
    product = port.remade(layer, axes=1, activity_regularizer=None)
    y = ours.PerStep(product, **port.like(layer, "product"))([a, b])
    start = keras.Input((1,), dtype=y.dtype)
    return ours.PerStep(keras.Model(start, start[:, 0], name="Squeeze"), **port.like(layer))(y)


@_rule(layers.Reshape)
def _reshape(use: Use, port: Port) -> Any:
    layer, before = use.operation, use.old_shapes[id(use.x)]
    steps, *features = layer.target_shape or [0]
    same_size = math.prod(features) == math.prod(before[2:])
    if not ((steps == -1 and same_size) or steps == before[1]):
        refuse(layer, f"It must keep the number of steps. {_POOL}")
    return _instead(use, port, ours.RaggedReshape, features)


@_rule(layers.TimeDistributed)
def _time_distributed(use: Use, port: Port) -> Any:
    return directly(use, port, lambda: port.copy(use.operation.layer))


@_rule(layers.Dropout, layers.AlphaDropout, layers.SpatialDropout1D)
def _dropout(use: Use, port: Port) -> Any:
    layer, rank = use.operation, len(use.x.shape)
    shape = (None, 1, None) if isinstance(layer, layers.SpatialDropout1D) else layer.noise_shape
    if shape is None:
        return _elementwise(use, port)
    noise = [1] * (rank - len(shape)) + list(shape)
    by_row = noise[1] == 1 and rank > 2 and type(layer) is not layers.AlphaDropout
    if not by_row:
        if noise[1] not in (1, None) and noise[1] != use.old_shapes[id(use.x)][1]:
            refuse(layer, "Its `noise_shape` must have 1, or None, for the steps.")
        noise[1] = 1 if noise[1] == 1 else None
        return _on_padded(use, port, lambda: port.remade(layer, noise_shape=noise), True)
    # Each row draws once, for all its steps.
    first = ours.SequencePool("first", **port.like(layer, "first"))(use.x)
    draw = layers.Dropout(
        layer.rate, [noise[0], *noise[2:]], layer.seed, **port.like(layer, "draw")
    )
    scales = draw(keras.ops.ones_like(first), **use.options)
    scales = ours.SequenceExpand(**port.like(layer, "expand"))([scales, use.x])
    product = layers.Multiply(dtype=layer.dtype_policy)
    return ours.PerStep(product, **port.like(layer))([use.x, scales])


# Layers that read along a sequence.


@_rule(layers.MaxPooling1D, layers.AveragePooling1D)
def _window_pool(use: Use, port: Port) -> Any:
    layer = use.operation
    if layer.pool_size != (1,):
        port.reads_along(layer)
    sizes = (layer.pool_size, layer.strides, layer.padding)
    return _instead(use, port, ours.SequenceWindowPool, *sizes, pool_type=layer.pool_mode)


@_rule(layers.GlobalMaxPooling1D, layers.GlobalAveragePooling1D)
def _global_pool(use: Use, port: Port) -> Any:
    port.reads_along(layer := use.operation)
    return pooled(use, port, "max" if "Max" in type(layer).__name__ else "mean", layer.keepdims)


@_rule(layers.AdaptiveMaxPooling1D, layers.AdaptiveAveragePooling1D)
def _adaptive_pool(use: Use, port: Port) -> Any:
    port.reads_along(layer := use.operation)
    if use.old_outputs[0].shape[1] != 1:
        refuse(layer, f"Keras needs a fixed length for it, unless `output_size` is 1. {_POOL}")
    return pooled(use, port, "max" if "Max" in type(layer).__name__ else "mean", keepdims=True)


@_rule(layers.UpSampling1D)
def _up_sampling(use: Use, port: Port) -> Any:
    return _instead(use, port, ours.SequenceUpSampling, use.operation.size)


@_rule(layers.ZeroPadding1D)
def _zero_padding(use: Use, port: Port) -> Any:
    return _instead(use, port, ours.SequencePad, tuple(use.operation.padding))


@_rule(layers.Cropping1D)
def _cropping(use: Use, port: Port) -> Any:
    if use.operation.cropping[1]:
        port.reads_along(use.operation)
    return _instead(use, port, SequenceCrop, tuple(use.operation.cropping))


@_rule(layers.GroupNormalization)
def _group_norm(use: Use, port: Port) -> Any:
    layer, rank = use.operation, len(use.x.shape)
    if rank < 3 or layer.axis % rank != rank - 1:
        refuse(layer, "Its channels must be on the last axis, after the steps.")
    port.reads_along(layer)

    def make() -> keras.Layer:
        port.replaces(layer)
        config = {k: x for k, x in port.arguments(layer).items() if k != "axis"}
        new = ours.SequenceGroupNorm(**config | port.like(layer))
        new.build(use.x.shape)
        copy_state(layer, new, {})
        return new

    return port.once(id(layer), make)(use.x, **use.options)


@_rule(layers.RNN, layers.SimpleRNN, layers.GRU, layers.LSTM, layers.Bidirectional, *ATTENTION)
@_rule(layers.AdditiveAttention, layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
def _sequence_reader(use: Use, port: Port) -> Any:
    layer = use.operation
    if use.kwargs.get("attention_mask") is not None:
        refuse(
            layer, "Leave out `attention_mask`: rows are kept apart, and `use_causal_mask` works."
        )
    if use.kwargs.get("return_attention_scores"):
        refuse(layer, "Leave out `return_attention_scores`, whose result has two axes of steps.")
    port.reads_along(layer)

    def make() -> keras.Layer:
        for _, x in walk(copy := port.wrapped(layer)):
            if isinstance(x, layers.RNN):
                x.unroll = False  # which needs a fixed length
        return copy

    return _on_padded(use, port, make, follows_mask=False)


def _on_padded(use: Use, port: Port, make: Callable[[], keras.Layer], follows_mask: bool) -> Any:
    def wrapped() -> keras.Layer:
        port.must_agree(use.operation, changed=True)
        (inner := make()).activity_regularizer = None
        return ours.OnPadded(inner, follows_mask=follows_mask, **port.like(use.operation))

    return port.once(id(use.operation), wrapped)(*use.args, **use.kwargs)
