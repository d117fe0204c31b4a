"""The base of the convolutions."""

from typing import Any

import keras
import tensorflow as tf

from tfops._keras.step_layer import StepLayer
from tfops._keras.stepwise import activates_steps_alone
from tfops._ops.bias import activated


class FilterLayer(StepLayer):
    """A `StepLayer` with a filter, a bias and an activation, configured as Conv1D's are."""

    _outputs: tuple[int, ...]  # the shape of a step before the activation
    # The kernel's output axes. Empty means all the axes after the first two.
    _output_axes: tuple[int, ...] = ()

    def __init__(
        self,
        *,
        activation: Any,
        use_bias: bool,
        kernel_initializer: Any,
        bias_initializer: Any,
        kernel_regularizer: Any,
        bias_regularizer: Any,
        kernel_constraint: Any,
        bias_constraint: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)

    def _add_kernel_and_bias(self, shape: tuple[int, ...], initializer: Any) -> None:
        """Keras calls the filter `kernel`. The bias has the shape of its output axes."""
        self.kernel = self.add_weight(
            name="kernel",
            shape=shape,
            initializer=initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=tuple(shape[axis] for axis in self._output_axes) or shape[2:],
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )

    def _activate(self, outputs: tf.RaggedTensor) -> tf.RaggedTensor:
        bias = None if self.bias is None else tf.convert_to_tensor(self.bias)
        return activated(outputs, bias, self.activation)

    def _can_keep_shapes(self) -> bool:
        return activates_steps_alone(self.activation) and super()._can_keep_shapes()

    def _activated(self, step: tuple[int, ...]) -> Any:
        """Activate one step, to learn the output's dtype and its shape, which "glu" changes."""
        activation = self.activation
        if isinstance(activation, keras.Layer) and type(activation) is not keras.layers.Activation:
            return activation(keras.KerasTensor((1, *step), self.compute_dtype))
        return activation(tf.zeros((1, *step), self.compute_dtype))

    def _output_dtype(self, first: keras.KerasTensor) -> str:
        return keras.backend.standardize_dtype(self._activated(self._outputs).dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }
