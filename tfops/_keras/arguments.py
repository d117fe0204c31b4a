"""The arguments that a wrapper was called with, to be changed and passed on to its layer."""

import enum
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host
from tfops._core.packing import pad_rows, padding_mask
from tfops._core.room import opened, real_slots, vouched
from tfops._core.rows import outer_rows
from tfops._keras.following import Masked
from tfops._keras.private import (
    in_order,
    mask_keywords,
    masks_of,
    passing_masks,
    takes_training,
    with_mask,
)
from tfops._keras.shapes import is_ragged, is_tensor
from tfops._keras.sources import ATTENTION
from tfops._keras.steps import Steps
from tfops._keras.sublayers import is_plain_graph
from tfops._keras.wrapper import unwrapped

LENGTH, OTHER = 13, 101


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
        bound = inspect.BoundArguments(self._signature, values)
        # Keras accepts only tensors as positional arguments, so pass the rest by name.
        args = list(itertools.takewhile(_has_tensor, bound.args))
        named = dict(list(zip(self._signature.parameters, bound.args, strict=False))[len(args) :])
        with passing_masks(self._layer):
            return self._layer(*args, **named, **bound.kwargs)


# The arguments of `OnPadded`, in the form that its layer gets them.


def padded_arguments(given: Arguments, first: Steps, in_place: bool) -> dict[int, Masked]:
    """Each tensor, by its id. The real steps come first, unless they must stay `in_place`."""
    padded = {id(given.first): _padded(first, in_place)}
    for x in given.tensors:
        if id(x) not in padded:
            padded[id(x)] = _beside(first, x, given.mask(x), in_place)
    if pair := given.key_and_value():
        (key, key_mask), (_, value_mask) = (padded[id(x)] for x in pair)
        if key_mask is not None and value_mask is not None:
            padded[id(pair[0])] = with_mask(_as_many(key, key_mask, value_mask), key_mask), key_mask
    return padded


def must_stay_in_line(given: Arguments) -> bool:
    """Whether masked steps keep their places, since another argument may go with them step by step.

    A recurrent state is not such an argument. If a key or a value is ragged, its steps are at the
    front, so those of the other must move there too.
    """
    several = len(given.tensors) - len(given.named("initial_state")) > 1
    return several and not any(map(is_ragged, given.key_and_value() or ()))


def _as_many(key: tf.Tensor, *masks: tf.Tensor) -> tf.Tensor:
    """Return `key` once each row is known to have as many keys as values."""

    @on_host
    def compare() -> list[tf.Tensor]:
        keys, values = (tf.reduce_sum(tf.cast(mask, tf.int32), 1) for mask in masks)
        return [tf.reduce_all(tf.equal(keys, values)), keys, values]

    fits, *lengths = compare()
    message = "`key` must have as many steps in each row as `value`. Received: {} instead of {}"
    return tf.identity(checks.require(key, fits, message, *lengths))


def _padded(steps: Steps, in_place: bool) -> Masked:
    """Padding goes up to the longest row, or with room to a bound of its length."""
    rows = steps.rows
    if in_place and steps.padded and steps.inputs.shape[1] != 0:
        x, size = steps.restore(rows.flat_values), tf.shape(steps.inputs)[:2]
        real = on_host(
            lambda: tf.ones(size, tf.bool) if steps.mask is None else tf.cast(steps.mask, tf.bool)
        )()
        return with_mask(x, real), real
    with mode.with_room(steps.room):
        real = padding_mask(rows, least=1)
        x = pad_rows(rows.flat_values, real)
        if steps.room and rows.ragged_rank > 1:  # a mean over a row of filler would be NaN
            x, real = (vouched(y, real_slots(outer_rows(rows))) for y in (x, real))
        return with_mask(x, real), real


def _beside(first: Steps, x: Any, mask: Any, in_place: bool) -> Masked:
    """What the layer gets for a later argument, and its mask."""
    levels = first.rows.ragged_rank
    if not is_ragged(x) and mask is None and levels == 1:
        return x, None
    name, like = "arguments", "the first argument's outer levels"
    if getattr(x, "ragged_rank", 1) < levels:  # it has no steps
        return opened(checks.same_steps(name, x, outer_rows(first.rows), like)).flat_values, None
    steps = Steps(x, mask, allow_room=first.room)
    rows = steps.rows
    if levels > 1:
        ends = checks.same_steps(name, outer_rows(rows), outer_rows(first.rows), like).flat_values
        values = checks.after(ends, rows.flat_values)
    elif rows.ragged_rank > 1:
        raise ValueError(
            f"`{name}` must be nested as the first argument is. Received: shape {rows.shape}"
        )
    else:
        message = (
            f"`{name}` must have as many rows as the first argument. Received: {{}} instead of {{}}"
        )
        values = checks.same_sizes(rows.values, steps.row_count, first.row_count, message)
    steps.rows = rows.with_flat_values(values)
    return _padded(steps, in_place)


# Finding which outputs of a layer still have the steps of its first argument.
#
# Real tensors can't tell, since some other axis may happen to be as long. So the layer is called
# symbolically, with the steps at other lengths.


class Axis(enum.Enum):
    """What the second axis of an output is."""

    FIXED = "there is none, or it has a fixed size"
    STEPS = "the steps of the first argument"
    OTHER_STEPS = "those of another"
    NEW_STEPS = "some other number of steps"


def second_axes(call: Callable[[int | None, int | None], Any]) -> list[Axis]:
    """`call(first, others)` gives the symbolic outputs for those lengths of the arguments."""

    def sizes(first: int | None, others: int | None) -> list[Any]:
        shapes = (y.shape for y in keras.tree.flatten(call(first, others)))
        return [shape[1] if len(shape) > 1 else 0 for shape in shapes]

    varying = [n is None for n in sizes(None, None)]
    found: list[Any] = [None] * len(varying)
    for others in (OTHER, LENGTH) if any(varying) else ():
        try:
            found = sizes(LENGTH, others)
            break
        except (ValueError, tf.errors.InvalidArgumentError):
            continue  # the layer wants equal lengths, or longer rows
    kinds = {None: Axis.STEPS, LENGTH: Axis.STEPS, OTHER: Axis.OTHER_STEPS}
    return [
        kinds.get(n, Axis.NEW_STEPS) if varies else Axis.FIXED
        for varies, n in zip(varying, found, strict=True)
    ]
