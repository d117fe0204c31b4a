"""The base of the convolutions."""

from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.sums import activated
from tfops._keras.shapes import Shape
from tfops._keras.step_layer import StepLayer, single
from tfops._keras.steps import Steps
from tfops._keras.stepwise import activates_steps_alone
from tfops.raw._conv.conv import group_width
from tfops.raw._windows import check_padding, check_window, place_window

_OBJECTS = (
    *("activation", "kernel_initializer", "bias_initializer"),
    *("kernel_regularizer", "bias_regularizer", "kernel_constraint", "bias_constraint"),
)


class FilterLayer(StepLayer):
    """A `StepLayer` with a filter, a bias and an activation, configured as Conv1D's are."""

    _outputs: tuple[int, ...]  # the shape of a step before the activation
    # The kernel's output axes. Empty means all the axes after the first two.
    _output_axes: tuple[int, ...] = ()

    def __init__(self, *, use_bias: bool, **kwargs: Any) -> None:
        objects = {name: kwargs.pop(name) for name in _OBJECTS}
        super().__init__(**kwargs)
        self._keep(**objects)
        self.use_bias = use_bias

    def _add_kernel_and_bias(self, shape: tuple[int, ...], initializer: Any) -> None:
        """Keras calls the filter `kernel`. The bias has the shape of its output axes."""
        self.kernel = self._weight("kernel", shape, initializer=initializer)
        outputs = tuple(shape[axis] for axis in self._output_axes) or shape[2:]
        self.bias = self._weight("bias", outputs) if self.use_bias else None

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


class ConvLayer(FilterLayer):
    """Holds `SequenceConv`'s arguments and weights."""

    _arguments: tuple[str, ...] = (
        *("filters", "kernel_size", "strides", "padding", "dilation_rate", "groups"),
        *("context_start", "padding_trainable", "use_bias"),
    )

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        strides: int,
        padding: str | int,
        dilation_rate: int,
        groups: int,
        context_start: int | None,
        padding_trainable: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = checks.integer("filters", filters, 1)
        self._outputs = (self.filters,)
        self.groups = self.filters // group_width(groups, self.filters, "`filters`")
        self.padding = padding = check_padding(single(padding))
        sizes = map(single, (kernel_size, strides, dilation_rate))
        window = check_window(("kernel_size", "strides", "dilation_rate"), *sizes)
        if context_start is not None and padding != "same":
            raise ValueError(
                "`context_start` places the window itself, so `padding` must keep its default. "
                f"Received: context_start={context_start!r}, padding={padding!r}"
            )
        window = place_window(window, context_start, padding if context_start is None else None)
        if padding_trainable and window.up + window.down == 0:
            raise ValueError(
                "`padding_trainable` needs a window that can leave the row. "
                f"Received: kernel_size={window.size}, padding={padding!r}"
            )
        self.kernel_size, self.strides = window.size, window.stride
        self.dilation_rate = window.dilation
        self.context_start = None if context_start is None else window.start
        self.padding_trainable = padding_trainable
        self._window = window

    def build(self, input_shape: Shape) -> None:
        features = self._features(input_shape)
        shape = (self.kernel_size, group_width(self.groups, features, "the features"), self.filters)
        self._add_kernel_and_bias(shape, self.kernel_initializer)
        self.padding_data = None
        if self.padding_trainable:
            rows = self._window.up + self._window.down
            self.padding_data = self.add_weight(
                name="padding_data", shape=(rows, features), initializer="zeros"
            )

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        self._features(inputs.shape, self.kernel.shape[1] * self.groups)
        steps = self._steps(checks.floats("inputs", inputs), mask)
        if steps.rows.flat_values.shape.rank != 2:
            raise ValueError(
                f"The input of `{self.name}` must have one axis of features; nested rows must be "
                f"ragged. Received: shape {inputs.shape}"
            )
        return steps, {}

    def _convolution(self, dtype: tf.DType) -> dict[str, Any]:
        """The arguments of `raw.sequence_conv`, other than the input."""
        return {
            "filter": tf.reshape(checks.weights("kernel", self.kernel, dtype), [-1, self.filters]),
            "padding_data": self.padding_data,
            "context_length": self.kernel_size,
            "context_start": self.context_start or 0,
            "context_stride": self.strides,
            "dilation": self.dilation_rate,
            "padding": self.padding if self.context_start is None else None,
            "groups": self.groups,
        }
