"""Group normalisation of ragged or masked sequences, as a layer."""

from typing import Any

import keras
import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._core.indexing import accumulator
from tfops._keras.base import register
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import StepLayer
from tfops.raw._sequence_group_norm import count_groups


@register
class SequenceGroupNorm(StepLayer):
    """`GroupNormalization` applied to each row alone, with the same weights.

    Args:
        groups: The number of groups of channels. -1 makes each channel a group: instance norm.
        epsilon: Added to each variance.
        center, scale: Whether to add the weight `beta`, and to multiply by `gamma`.
        The initializers, regularizers and constraints: As for `GroupNormalization`.

    Shapes:
        Ragged, nested or padded `[rows, steps, ..., channels]` keeps its shape.

    >>> x = tf.ragged.constant([[[1.0], [3.0]], [[7.0]]], ragged_rank=1)
    >>> tfops.layers.SequenceGroupNorm(1, epsilon=3)(x).to_list()
    [[[-0.5], [0.5]], [[0.0]]]
    """

    _arguments = ("groups", "epsilon", "center", "scale")

    def __init__(
        self,
        groups: int = 32,
        *,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        # As in Keras, the statistics are those of the input before it is rounded to half precision.
        super().__init__(**{"autocast": False, **kwargs})
        self.groups = -1 if groups == -1 else checks.integer("groups", groups, 1)
        self.epsilon = checks.magnitude("epsilon", epsilon, allow_zero=False)
        self.center, self.scale = center, scale
        self._keep(beta_initializer=beta_initializer, gamma_initializer=gamma_initializer)
        self._keep(beta_regularizer=beta_regularizer, gamma_regularizer=gamma_regularizer)
        self._keep(beta_constraint=beta_constraint, gamma_constraint=gamma_constraint)

    def build(self, input_shape: Shape) -> None:
        self._channels = self.compute_output_shape(input_shape)[-1]
        shape = (self._channels,)
        self.gamma = self._weight("gamma", shape, autocast=False) if self.scale else None
        self.beta = self._weight("beta", shape, autocast=False) if self.center else None

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        self._features(rows.shape, self._channels)
        if checks.floats("inputs", rows).dtype != self.compute_dtype:
            rows = tf.cast(rows, accumulator(tf.as_dtype(self.compute_dtype)))
        wide = accumulator(rows.dtype)
        weights = (None if x is None else tf.cast(x, wide) for x in (self.gamma, self.beta))
        outputs = raw.sequence_group_norm(rows, *weights, groups=self.groups, epsilon=self.epsilon)
        return tf.cast(outputs, self.compute_dtype)

    def _output_dtype(self, first: keras.KerasTensor) -> str:
        return self.compute_dtype

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        count_groups(self.groups, self._features(input_shape))
        return tuple(input_shape)
