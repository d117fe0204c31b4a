"""Running an ordinary layer on every step."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import beside, first_rows, on_host, pad_to, sizes
from tfops._core.room import closed, opened, real_slots
from tfops._core.rows import spoiled_if
from tfops._keras import stored
from tfops._keras.advice import check_for_per_step
from tfops._keras.base import register
from tfops._keras.bias_sums import call_on_steps
from tfops._keras.private import OnlyIf, mask_of, masks_of, takes_training, with_logits, with_mask
from tfops._keras.shapes import Shape, comes_later, is_ragged, split_shape
from tfops._keras.sources import makes_mask
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps, within_steps
from tfops._keras.stepwise import call_with_filler, takes_step_mask, treats_steps_alone
from tfops._keras.sublayers import build_by_call, fully_built, walk
from tfops._keras.wrapper import Wrapper, check_layer, name_after

_NO_STATISTICS = (
    keras.layers.Activation,
    keras.layers.Add,
    keras.layers.Concatenate,
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.Multiply,
)


@register
class PerStep(Wrapper, StepLayer):
    """Apply a dense layer, such as Dense, Dropout or a whole model, to every real step.

    The layer sees the steps of all rows as one batch, so BatchNormalization takes its statistics
    from the real steps alone. In a padded batch, masked steps get zeros. A batch with no real
    step leaves its state as it was. If the layer masks steps, as `Embedding(mask_zero=True)` does,
    the output has that mask too.

    Args:
        layer: A layer with one output, and one input or a list of them: `[steps, features...]`.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives `[rows, steps, outputs...]`. Several
        inputs must have the same rows, and a mask on any of them holds for all.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([3, 8]), [1, 2])
    >>> tfops.layers.PerStep(keras.layers.Dense(4))(x).shape
    TensorShape([2, None, 4])
    """

    _reads_rows = _makes_mask = False
    _takes_none = True

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        # The wrapped layer casts its own inputs, under its own policy.
        super().__init__(**{"autocast": False, **name_after(layer, "per_step", kwargs)})
        self.layer = check_layer(layer)
        self._takes_training = takes_training(layer)
        self._needs_mask = not treats_steps_alone(layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or ("inputs" not in kwargs and not args):
            check_for_per_step(self.layer)
            raise ValueError(
                f"`{self.name}` must be called on one tensor or one list of them. "
                f"Received: {len(args)} positional arguments"
            )
        given = keras.tree.flatten(args[0] if args else kwargs["inputs"])
        masks = list(map(mask_of, given))
        # A symbolic input may get its mask only when it is real.
        unsure = comes_later(given[0]) and masks[0] is None
        if len(given) > 1 and (unsure or any(mask is not masks[0] for mask in masks)):
            self._note_checks(True)  # the masks must be compared
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Any) -> None:
        shapes = keras.tree.map_shape_structure(_step_shape, input_shape)
        ranks = keras.tree.flatten(keras.tree.map_shape_structure(len, shapes))
        if max(ranks) <= 2:
            check_for_per_step(self.layer)
        try:
            build_by_call(self.layer, shapes)
        except (ValueError, IndexError):
            # The cause may be a sublayer that reads along a sequence. If so, name it.
            for _, layer in walk(self.layer) if max(ranks) <= 2 else ():
                check_for_per_step(layer)
            raise
        self._needs_mask = not treats_steps_alone(self.layer)  # which may have new sublayers
        self._makes_mask = any(hasattr(x, "output") for x in self._mask_makers())

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        first, *others = keras.tree.flatten(inputs)
        mask, *other_masks = _masks(inputs, mask) or [None]
        mask, differ = _compared(mask, other_masks)
        if differ is not None:
            self._refuse_xla(training, first)
        mask, inner_mask = (None, mask.flat_values) if within_steps(mask) else (mask, None)
        steps = self._steps(first, mask)
        others = [steps.select(checks.same_steps("inputs", x, first, "the first")) for x in others]
        flat = [x.flat_values for x in (steps.rows, *others)]
        made: list[tf.Tensor] = []

        def run(flat: list[tf.Tensor]) -> tf.Tensor:
            if inner_mask is not None:  # `_guarded` may have added a step
                size = tf.shape(flat[0])[0]
                own = inner_mask if steps.room else pad_to(inner_mask, size, 0, True)
                flat = [with_mask(tf.identity(x), own) for x in flat]
            x = keras.tree.pack_sequence_as(inputs, flat)
            if steps.room:
                outputs = call_with_filler(self.layer, x, real_slots(steps.rows), training)
            else:
                given = training is not None and self._takes_training
                outputs = call_on_steps(self.layer, x, {"training": training} if given else {})
            made.append(mask_of(self._one(outputs)))
            return outputs

        values = self._guarded(run, flat, steps) if self._may_count_steps(flat) else run(flat)
        if steps.room and differ is not None:
            values = with_logits(lambda x: spoiled_if(differ, x), values)
        return self._masked(steps.restore(values), steps, inner_mask is not None, *made)

    def _masked(self, outputs: Any, steps: Steps, got_inner: bool, made: Any = None) -> Any:
        """Give `outputs` the mask that the layer has `made`, if it is one of the steps.

        One inside a step, such as a mask of a word's letters, goes on only if it came in.
        """
        rank = 0 if made is None else made.shape.rank
        if rank == 1 or (rank == 2 and got_inner):
            if not steps.room:  # `_guarded` may have added a step
                made = on_host(first_rows)(made, tf.shape(steps.rows.flat_values)[0])
            return with_mask(outputs, steps.restore(made))
        if self._makes_mask:
            stored.refuse(
                self,
                "`layer` must pass on the mask that it makes of the steps; or else call the layer "
                f"that makes it before the PerStep. Received: `{self.layer.name}`, which drops the "
                f"mask of `{self._mask_makers()[0].name}`",
            )
        return outputs

    def _mask_makers(self) -> list[keras.Layer]:
        """The inner layers that may mask steps. Only in a graph do they have an `output`."""
        return [
            x
            for _, x in walk(self.layer)
            if makes_mask(x) and not hasattr(x, "_reads_rows")
            if not hasattr(x, "output") or len(x.output.shape) == 2
        ]

    def _can_keep_shapes(self) -> bool:
        known = takes_step_mask(self.layer) and not self._makes_mask
        return known and super()._can_keep_shapes()

    def _may_count_steps(self, flat: list[tf.Tensor]) -> bool:
        """Whether the layer may keep statistics. Lookups and some of Keras's own layers don't."""
        if type(self.layer) in _NO_STATISTICS and self.layer.activity_regularizer is None:
            return isinstance(getattr(self.layer, "activation", None), keras.Layer)
        return any(x.dtype.is_floating for x in flat) or bool(self.layer.weights)

    def _guarded(self, run: Callable[..., tf.Tensor], flat: list[Any], steps: Steps) -> tf.Tensor:
        """Run the layer safely on a batch that may have no steps.

        Statistics over no steps are NaN. So the layer gets filler or a stand-in step, and its
        updates are dropped.
        """
        count = tf.shape(flat[0])[0]

        def at_least_one(x: tf.Tensor) -> tf.Tensor:
            make = tf.ones if x.dtype.is_floating else tf.zeros
            shape = [tf.maximum(1 - count, 0), *sizes(x)[1:]]
            return beside(x, lambda: tf.concat([x, make(shape, x.dtype)], 0))()

        with OnlyIf(tf.reduce_any(real_slots(steps.rows)) if steps.room else count > 0) as scope:
            y = run(flat if steps.room else list(map(at_least_one, flat)))
        for loss in scope.losses:
            self.add_loss(loss)
        return y if steps.room else with_logits(lambda x: first_rows(x, count), y)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        mask = next(iter(_masks(inputs, mask)), None)
        return None if within_steps(mask) or self._makes_mask else mask  # `call` sets those

    def compute_output_shape(self, input_shape: Any) -> Shape:
        outers: list[Shape] = []
        keras.tree.map_shape_structure(lambda x: outers.append(split_shape(x)[0]), input_shape)
        shapes = keras.tree.map_shape_structure(_step_shape, input_shape)
        return (*outers[0], *self.layer.compute_output_shape(shapes)[1:])

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        first = keras.tree.flatten(inputs)[0]
        steps = keras.tree.map_structure(
            lambda x: keras.KerasTensor(_step_shape(x.shape), x.dtype), inputs
        )
        # A call would be recorded in the layer, and spoil a file in which it is also used bare.
        find = self.layer.compute_output_spec if fully_built(self.layer) else self.layer
        spec = self._one(find(steps))
        shape = (*split_shape(first.shape)[0], *spec.shape[1:])
        return keras.KerasTensor(shape, spec.dtype, ragged=is_ragged(first))

    def _one(self, outputs: Any) -> Any:
        if not (tf.is_tensor(outputs) or isinstance(outputs, keras.KerasTensor)):
            raise ValueError(f"`layer` must return one tensor. Received: {outputs}")
        return outputs


def _step_shape(shape: Shape) -> Shape:
    return (None, *split_shape(shape)[1])


def _masks(inputs: Any, masks: Any) -> list[Any]:
    """The masks of those inputs that have one."""
    masks = masks_of(inputs, masks) if keras.tree.is_nested(inputs) else [masks]
    return [x for x in masks if x is not None]


@on_host
def _compared(first: Any, others: list[Any]) -> tuple[Any, tf.Tensor | None]:
    """The mask `first` once it is known to equal the `others`, and whether any of those differs."""
    counts = []
    for other in others:
        if other is not first:
            other = checks.same_steps("mask", other, first, "the first input's")
            a, b = (tf.cast(getattr(opened(x), "flat_values", x), tf.bool) for x in (first, other))
            counts.append(tf.reduce_sum(tf.cast(tf.not_equal(a, b), tf.int32)))
    if not counts:
        return first, None
    unlike = tf.reduce_max(counts)
    message = "The inputs must have the same mask. Received: masks that differ at {} steps"
    a = checks.require(a, tf.equal(unlike, 0), message, unlike)
    return closed(first.with_flat_values(a)) if is_ragged(first) else a, unlike > 0
