"""Running a layer that wants padded input on ragged rows."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host
from tfops._core.packing import as_rows, packing_for
from tfops._core.room import closed, fitted, in_jit
from tfops._core.rows import with_innermost
from tfops._keras import stored
from tfops._keras.advice import check_for_on_padded
from tfops._keras.arguments import Arguments, Axis, must_stay_in_line, padded_arguments, second_axes
from tfops._keras.base import register
from tfops._keras.by_length import obstacle, run_by_length
from tfops._keras.following import follows_mask, run_with_masks
from tfops._keras.private import (
    masks_of,
    passing_masks,
    take_signatures,
    with_logits,
    without_cudnn,
)
from tfops._keras.shapes import (
    Shape,
    comes_later,
    is_nested,
    is_ragged,
    last_open_axis,
    split_shape,
)
from tfops._keras.sources import step_arguments
from tfops._keras.step_layer import StepLayer
from tfops._keras.sublayers import finish_building, fully_built, is_plain_graph, walk
from tfops._keras.wrapper import Proxy, check_layer, name_after, unwrapped


@register
class OnPadded(Proxy, StepLayer):
    """Run a layer that wants padded input, such as an LSTM or attention, on ragged rows.

    Call it as you would the layer. Each row gets what the layer gives for that row alone.

    Keras's recurrent and attention layers, and models of those and of layers that treat each step
    alone, run once on the padded batch, with their masks. Any other layer runs once for each length
    in the batch, on rows with no padding. That is right for any layer, but can be slower.

    With several tensor arguments, masked steps stay where they are, so that they keep in line with
    an `attention_mask` or a key. A recurrent layer's `initial_state` doesn't count as one.

    Args:
        layer: A layer or a model over `[rows, steps, features...]`.
        follows_mask: True vouches that no masked step changes the layer's results for the real
            ones, so that it can run on the padded batch. `tfops.check_rows` tests that.

    Shapes:
        An output that still has the steps of the first argument comes back in that argument's
        form, and one of a fixed size as it is. Any other steps are an error. Nested rows run as
        one batch of their innermost rows.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([3, 8]), [1, 2])
    >>> tfops.layers.OnPadded(keras.layers.LSTM(4, return_sequences=True))(x).shape
    TensorShape([2, None, 4])
    >>> y = tfops.layers.OnPadded(keras.layers.MultiHeadAttention(2, 4))(x, x)
    >>> y.row_lengths().numpy().tolist()
    [1, 2]
    """

    _arguments = ("follows_mask",)
    _takes_none = True

    def __init__(self, layer: keras.Layer, *, follows_mask: bool = False, **kwargs: Any) -> None:
        take_signatures(self, check_layer(layer))
        super().__init__(**{"autocast": False, **name_after(layer, "on_padded", kwargs)})
        if any(isinstance(x, StepLayer) for x in (layer, getattr(layer, "layer", None))):
            raise ValueError(
                "`layer` must not be a tfops layer, which takes ragged input without a wrapper. "
                f"Received: the {type(layer).__name__} `{layer.name}`"
            )
        check_for_on_padded(layer)
        self.layer = layer
        self._reverses = _reverses(layer)
        self.follows_mask = follows_mask
        self._by_length = False  # whether a call has run the rows of each length by themselves
        self._probes: dict[str, tuple[Axis, ...]] = {}
        self._has_steps = ()  # for each output of the latest call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built and not fully_built(self.layer):
            with keras.name_scope(self.name):  # unlike `build`, this shows the layer the dtypes
                self._symbolically(Arguments(self, args, kwargs), None, None)
        return super().__call__(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> None:
        named = {name: _innermost(shape) for name, shape in kwargs.items()}
        with passing_masks(self.layer):
            if not self.layer.built:
                self.layer.build(*map(_innermost, args), **named)
            finish_building(self.layer)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        given = Arguments(self, args, kwargs)
        have_steps = self._probe(given, lambda x: is_ragged(x) or given.mask(x) is not None)
        known, by_length = self._design(given, self._is_padded(given))
        self._check_nested_statistics(given)
        in_place = must_stay_in_line(given) and not by_length
        with mode.for_layer(given.training):
            steps = self._steps(given.first, given.mask(given.first))
            for position, x in enumerate(step_arguments(args, kwargs)):
                if x is not given.first and x.shape.rank > 2 and not given.named("attention_mask"):
                    self._check_mask(x, given.mask(x), position)
            padded = padded_arguments(given, steps, in_place)
        with without_cudnn(self.layer) if in_jit() else contextlib.nullcontext():
            if by_length:
                outputs = run_by_length(self, given, padded, have_steps)
            elif known and (inputs := given.for_graph()):
                with passing_masks(self.layer):
                    masked = [padded[id(x)] for x in inputs]
                    outputs = run_with_masks(self.layer, masked, given.training)
            else:
                outputs = given.call(
                    lambda x: padded[id(x)][0], lambda x: padded.get(id(x), [None])[-1]
                )
        real = padded[id(given.first)][1]

        def with_steps(y: tf.Tensor) -> tf.Tensor:
            y = checks.same_steps("outputs", y, real, "the first argument, or a known length")
            places = on_host(tf.reverse)(real, [1]) if self._reverses and not by_length else real
            values = packing_for(places).pack(as_rows(y).values)
            return steps.restore(fitted(values, steps.rows.flat_values) if steps.room else values)

        def without_steps(y: tf.Tensor) -> Any:
            return closed(with_innermost(steps.rows, tf.identity(y), None))

        with mode.for_layer(given.training), mode.with_room(steps.room):
            flat = [
                with_logits(with_steps if has_steps else without_steps, y)
                for y, has_steps in zip(keras.tree.flatten(outputs), have_steps, strict=True)
            ]
        return keras.tree.pack_sequence_as(outputs, flat)

    def _design(self, given: Arguments, is_padded: Callable[[Any], bool]) -> tuple[bool, bool]:
        """Whether the layer is known to follow masks, and whether it must run on each length."""
        ranks = [
            len(_padded_shape(x, given.first)) if x is given.first or is_padded(x) else None
            for x in given.tensors
        ]
        usable = given.for_graph() or not is_plain_graph(self.layer)
        if usable and follows_mask(self.layer, ranks, at_front=not must_stay_in_line(given)):
            return True, False
        if self.follows_mask or not any(map(is_padded, given.tensors)):
            return False, False
        if in_jit() and not comes_later(given.first):
            raise ValueError(
                "Under `tfops.jit`, `layer` must be known to follow a mask, since running once for "
                "each length can't be compiled. If it does follow one, pass `follows_mask=True`. "
                f"Received: the {type(self.layer).__name__} `{self.layer.name}`"
            )
        dense = [x for x, rank in zip(given.tensors, ranks, strict=True) if rank is None]
        if not comes_later(given.first) and (message := obstacle(self.layer, given, dense)):
            stored.refuse(self, message)
            return False, False
        self._by_length, self.supports_jit = True, False
        return False, True

    def _check_nested_statistics(self, given: Arguments) -> None:
        """The inner rows that `tfops.jit` adds copy the first, so a norm would count them."""
        norms = [x for _, x in walk(self.layer) if isinstance(x, keras.layers.BatchNormalization)]
        if in_jit() and norms and given.training and getattr(given.first, "ragged_rank", 1) > 1:
            raise ValueError(
                "Under `tfops.jit`, `layer` must not train a batch norm on nested rows; put the "
                f"norm in a `PerStep` outside. Received: `{norms[0].name}` in `{self.name}`"
            )

    @staticmethod
    def _is_padded(given: Arguments) -> Callable[[Any], bool]:
        levels = getattr(given.first, "ragged_rank", 1)
        return lambda x: getattr(x, "ragged_rank", 0) >= levels or given.mask(x) is not None

    def _can_keep_shapes(self) -> bool:
        """False if a sublayer has an activity loss, since Keras would count the extra padding."""
        inside = any(x.activity_regularizer is not None for _, x in walk(self.layer))
        return not (inside or self._by_length) and super()._can_keep_shapes()

    def _probe(self, given: Arguments, gets_padding: Callable[[Any], bool]) -> tuple[bool, ...]:
        """For each output, whether it has the steps of the first argument."""
        if (key := given.describe()) not in self._probes:
            self._probes[key] = tuple(second_axes(lambda *n: self._symbolically(given, *n)))
        axes, others = self._probes[key], [x for x in given.tensors if x is not given.first]
        if (Axis.NEW_STEPS in axes and any(map(gets_padding, given.tensors))) or (
            Axis.OTHER_STEPS in axes and any(map(gets_padding, others))
        ):
            raise ValueError(
                "`layer` must keep the steps of its first argument, or give a result of a fixed "
                "size; otherwise the padding can't be told from real steps. tfops has "
                "`SequenceConvTranspose` and `SequenceUpSampling`. Received: the "
                f"{type(self.layer).__name__} `{self.layer.name}`, which gives other steps"
            )
        self._has_steps = tuple(axis is Axis.STEPS for axis in axes)
        return self._has_steps

    def _symbolically(self, given: Arguments, length: int | None, others: int | None) -> Any:
        """Call the layer with these numbers of steps in the first argument and in the others."""

        def placeholder(x: Any) -> keras.KerasTensor:
            shape = _padded_shape(x, given.first, length if x is given.first else others)
            return keras.KerasTensor(shape, keras.backend.standardize_dtype(x.dtype))

        return given.call(placeholder, lambda _: None)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        mask = masks_of(inputs, mask)[0]
        masks = [mask if has_steps else None for has_steps in self._has_steps]
        return masks if mask is not None and len(masks) > 1 else next(iter(masks), None)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = Arguments(self, args, kwargs)
        outputs, outer = self._symbolically(given, None, None), split_shape(given.first.shape)[0]
        self._design(given, lambda x: x is given.first or len(x.shape) > 2)  # before `compile` asks

        def restored(y: keras.KerasTensor, has_steps: bool) -> keras.KerasTensor:
            if has_steps:
                shape, ragged = (*outer, *y.shape[2:]), is_ragged(given.first)
            else:
                shape, ragged = (*outer[:-1], *y.shape[1:]), is_nested(given.first)
            return keras.KerasTensor(shape, y.dtype, ragged=ragged)

        flat = list(map(restored, keras.tree.flatten(outputs), self._probe(given, is_ragged)))
        return keras.tree.pack_sequence_as(outputs, flat)

    def compute_output_shape(self, *shapes: Any) -> Any:
        def placeholder(shape: Shape) -> keras.KerasTensor:
            return keras.KerasTensor(shape, self.layer.input_dtype, ragged=None in shape[1:])

        inputs = (keras.tree.map_shape_structure(placeholder, shape) for shape in shapes)
        return keras.tree.map_structure(lambda y: y.shape, self.compute_output_spec(*inputs))


def _padded_shape(x: Any, first: Any, steps: int | None = None) -> Shape:
    """The shape in which the layer gets the argument `x`."""
    outer, step = split_shape(tuple(x.shape))
    if is_ragged(x) and len(outer) < len(split_shape(tuple(first.shape))[0]):
        return (None, *step)  # one value for each nested row
    rows = x.shape[0] if len(split_shape(tuple(first.shape))[0]) == 2 and x.shape else None
    if x is first or is_ragged(x) or (len(x.shape) > 1 and outer[-1] is None):
        return (rows, steps, *step)
    return (rows, *x.shape[1:])


def _innermost(shapes: Any) -> Any:
    """Shapes without the outer levels of nested rows."""

    def inner(shape: Shape) -> Shape:
        axis = last_open_axis(shape)
        return (None, *shape[axis:]) if axis > 1 else shape

    return keras.tree.map_shape_structure(inner, shapes)


def _reverses(layer: keras.Layer) -> bool:
    """Whether the output's steps run backwards, so that its padding comes first."""

    def backwards(x: Any) -> bool:
        x = x.forward_layer if isinstance(x, keras.layers.Bidirectional) else x
        return isinstance(x, keras.layers.RNN) and x.go_backwards and x.return_sequences

    layer = unwrapped(layer)
    found = [x for _, x in walk(layer)]
    paired = {id(x.backward_layer) for x in found if isinstance(x, keras.layers.Bidirectional)}
    inner = next((x for x in found if backwards(x) and id(x) not in paired), None)
    if inner is not None and not backwards(layer):
        raise ValueError(
            "A layer with `go_backwards=True` must have an OnPadded of its own, since Keras "
            f"doesn't reverse its mask. Received: `{inner.name}` inside `{layer.name}`"
        )
    return backwards(layer)
