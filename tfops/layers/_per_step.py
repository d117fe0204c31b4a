"""Running an ordinary layer on every step."""

from typing import Any

import keras
import tensorflow as tf

from tfops._core.indexing import first_rows
from tfops._keras.base import StepLayer, register
from tfops._keras.quirks.building import build_by_call
from tfops._keras.quirks.signatures import takes_training
from tfops._keras.quirks.substitution import OnlyIf
from tfops._keras.shapes import Shape, is_ragged, split_shape
from tfops._keras.steps import Steps
from tfops._keras.wrapper import Wrapper, check_layer


@register
class PerStep(Wrapper, StepLayer):
    """Apply a dense layer, such as Dense, Dropout or a whole model, to every real step.

    The layer sees the steps of all rows as one batch, so BatchNormalization takes its statistics
    from the real steps alone. In a padded batch, masked steps get zeros. A batch with no real
    step leaves its state as it was.

    Args:
        layer: A layer with one input and one output, `[steps, features...]`.

    Shapes:
        Ragged or padded `[rows, steps, features...]` gives `[rows, steps, outputs...]`.

    >>> x = tf.RaggedTensor.from_row_lengths(tf.ones([3, 8]), [1, 2])
    >>> tfops.layers.PerStep(keras.layers.Dense(4))(x).shape
    TensorShape([2, None, 4])
    """

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        # The wrapped layer casts its own inputs, under its own policy.
        super().__init__(**{"autocast": False, **kwargs})
        self.layer = check_layer(layer)
        self._takes_training = takes_training(layer)
        if getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking):
            raise ValueError(
                "`layer` must not make a mask, which would be lost; call it directly instead. "
                f"Received: the {type(layer).__name__} `{layer.name}`"
            )

    def build(self, input_shape: Shape) -> None:
        build_by_call(self.layer, (None, *split_shape(input_shape)[1]))

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        steps = Steps(inputs, mask)
        values = steps.rows.flat_values
        counts = values.dtype.is_floating or self.layer.weights  # a lookup has no statistics
        # Keras passes `training` down by itself, but not in version 3.9's `stateless_call`.
        passed = {"training": training} if training is not None and self._takes_training else {}
        values = (
            self._guarded(values, passed) if counts else self._one(self.layer(values, **passed))
        )
        self._penalise(steps.rows.with_flat_values(values))
        return steps.restore(values)

    def _guarded(self, x: tf.Tensor, passed: dict[str, Any]) -> tf.Tensor:
        """Statistics over no steps are NaN, so show the layer a stand-in, which leaves no trace."""
        count, rank = tf.shape(x)[0], x.shape.rank
        filler = {"constant_values": 1} if x.dtype.is_floating else {}
        padded = tf.pad(x, [[0, tf.maximum(1 - count, 0)]] + [[0, 0]] * (rank - 1), **filler)
        padded.set_shape([None, *x.shape[1:]])
        with OnlyIf(count > 0) as scope:
            y = self._one(self.layer(padded, **passed))
        for loss in scope.losses:
            self.add_loss(loss)
        return first_rows(y, count)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        return (*outer, *self.layer.compute_output_shape((None, *step))[1:])

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        outer, step = split_shape(inputs.shape)
        spec = self._one(self.layer(keras.KerasTensor((None, *step), inputs.dtype)))
        return keras.KerasTensor((*outer, *spec.shape[1:]), spec.dtype, ragged=is_ragged(inputs))

    def _one(self, outputs: Any) -> Any:
        if not (tf.is_tensor(outputs) or isinstance(outputs, keras.KerasTensor)):
            raise ValueError(f"`layer` must return one tensor. Received: {outputs}")
        return outputs
