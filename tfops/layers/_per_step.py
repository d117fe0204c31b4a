"""Running an ordinary layer on every step."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import beside, first_rows, on_host, sizes
from tfops._core.row_checks import spoiled_if
from tfops._core.spare_row import real_slots, with_stand_ins
from tfops._core.warn import warn
from tfops._keras.advice import check_for_per_step
from tfops._keras.base import register
from tfops._keras.lost_masks import makes_mask
from tfops._keras.quirks.building import build_by_call
from tfops._keras.quirks.masks import mask_of, masks_of
from tfops._keras.quirks.signatures import takes_training
from tfops._keras.quirks.sublayers import walk
from tfops._keras.quirks.substitution import OnlyIf
from tfops._keras.shapes import Shape, is_ragged, split_shape
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps
from tfops._keras.stepwise import call_with_step_mask, takes_step_mask, treats_steps_alone
from tfops._keras.wrapper import Wrapper, check_layer

_NO_STATISTICS = (
    keras.layers.Activation,
    keras.layers.Add,
    keras.layers.Concatenate,
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.Multiply,
)
_MASK_IS_LOST = (
    "`layer` must not make a mask of the steps, which would be lost; call it before the PerStep. "
    "Received: the {} `{}`"
)


@register
class PerStep(Wrapper, StepLayer):
    """Apply a dense layer, such as Dense, Dropout or a whole model, to every real step.

    The layer sees the steps of all rows as one batch, so BatchNormalization takes its statistics
    from the real steps alone. In a padded batch, masked steps get zeros. A batch with no real
    step leaves its state as it was.

    Args:
        layer: A layer with one output, and one input or a list of them: `[steps, features...]`.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives `[rows, steps, outputs...]`. Several
        inputs must have the same rows, and a mask on any of them holds for all.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([3, 8]), [1, 2])
    >>> tfops.layers.PerStep(keras.layers.Dense(4))(x).shape
    TensorShape([2, None, 4])
    """

    _reads_rows = False

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        # The wrapped layer casts its own inputs, under its own policy.
        super().__init__(**{"autocast": False, **kwargs})
        self.layer = check_layer(layer)
        self._takes_training = takes_training(layer)
        self._looked_for_mask_makers = False
        if makes_mask(layer) and not hasattr(layer, "_reads_rows"):
            raise ValueError(_MASK_IS_LOST.format(type(layer).__name__, layer.name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or ("inputs" not in kwargs and not args):
            check_for_per_step(self.layer)
            raise ValueError(
                f"`{self.name}` must be called on one tensor or one list of them. "
                f"Received: {len(args)} positional arguments"
            )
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

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        first, *others = keras.tree.flatten(inputs)
        mask, *other_masks = _masks(inputs, mask) or [None]
        mask, differ = _compared(mask, other_masks)
        steps = self._steps(first, mask)
        others = [steps.select(checks.same_steps("inputs", x, first, "the first")) for x in others]
        flat = [x.flat_values for x in (steps.rows, *others)]
        # Keras passes `training` down by itself, but not in version 3.9's `stateless_call`.
        passed = {"training": training} if training is not None and self._takes_training else {}

        def run(flat: list[tf.Tensor]) -> tf.Tensor:
            outputs = self._one(self.layer(keras.tree.pack_sequence_as(inputs, flat), **passed))
            self._report_inner_mask(outputs, steps)
            return outputs

        real = real_slots(steps.rows) if steps.spare else None
        if real is not None:
            flat = [with_stand_ins(x, real) for x in flat]
        if real is not None and not treats_steps_alone(self.layer):
            with OnlyIf(tf.reduce_any(real)):
                x = keras.tree.pack_sequence_as(inputs, flat)
                values = self._one(call_with_step_mask(self.layer, x, real, training))
        else:
            values = self._guarded(run, flat, real) if self._may_count_steps(flat) else run(flat)
        if steps.spare and differ is not None:
            values = spoiled_if(differ, values)
        return steps.restore(values)

    def _report_inner_mask(self, outputs: tf.Tensor, steps: Steps) -> None:
        """Report an inner layer that masks steps, since that mask would be lost.

        A mask inside a step, such as one over a word's letters, is fine.
        """
        if self._looked_for_mask_makers:
            return
        for maker in filter(makes_mask, (x for _, x in walk(self.layer))):
            if hasattr(maker, "output"):  # true only inside a Functional or Sequential model
                over_steps = len(maker.output.shape) == 2 and not hasattr(maker, "_reads_rows")
            else:
                over_steps = getattr(mask_of(outputs), "ndim", 0) == 1
            if over_steps and steps.padded and steps.mask is None:
                raise ValueError(_MASK_IS_LOST.format(type(maker).__name__, maker.name))
            if over_steps:
                warn(
                    f"`{self.name}` drops the mask that `{maker.name}` makes of the steps. "
                    "Call that layer before the PerStep."
                )
        self._looked_for_mask_makers = True

    def _can_keep_shapes(self) -> bool:
        return takes_step_mask(self.layer) and super()._can_keep_shapes()

    def _may_count_steps(self, flat: list[tf.Tensor]) -> bool:
        """Whether the layer may keep statistics. Lookups and some of Keras's own layers don't."""
        if type(self.layer) in _NO_STATISTICS and self.layer.activity_regularizer is None:
            return isinstance(getattr(self.layer, "activation", None), keras.Layer)
        return any(x.dtype.is_floating for x in flat) or bool(self.layer.weights)

    def _guarded(
        self, run: Callable[..., tf.Tensor], flat: list[tf.Tensor], real: tf.Tensor | None
    ) -> tf.Tensor:
        """Run the layer safely on a batch that may have no steps.

        Statistics over no steps are NaN. So the layer gets a stand-in step, and its updates are
        dropped.
        """
        count = tf.shape(flat[0])[0]

        def at_least_one(x: tf.Tensor) -> tf.Tensor:
            make = tf.ones if x.dtype.is_floating else tf.zeros
            shape = [tf.maximum(1 - count, 0), *sizes(x)[1:]]
            return beside(x, lambda: tf.concat([x, make(shape, x.dtype)], 0))()

        with OnlyIf(count > 0 if real is None else tf.reduce_any(real)) as scope:
            y = run(list(map(at_least_one, flat)))
        for loss in scope.losses:
            self.add_loss(loss)
        return first_rows(y, count)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return next(iter(_masks(inputs, mask)), None)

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
        spec = self._one(self.layer(steps))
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
            a, b = (tf.cast(getattr(x, "flat_values", x), tf.bool) for x in (first, other))
            counts.append(tf.reduce_sum(tf.cast(tf.not_equal(a, b), tf.int32)))
    if not counts:
        return first, None
    unlike = tf.reduce_max(counts)
    message = "The inputs must have the same mask. Received: masks that differ at {} steps"
    a = checks.require(a, tf.equal(unlike, 0), message, unlike)
    return first.with_flat_values(a) if is_ragged(first) else a, unlike > 0
