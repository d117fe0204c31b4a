"""What the layers share: the backend check, activity losses, and a kernel with its bias."""

from typing import Any

import keras
import tensorflow as tf

from tfops.raw._kernel import accumulator

Shape = tuple[int | None, ...]

register = keras.saving.register_keras_serializable(package="tfops")


def check_backend(owner: object) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{type(owner).__name__} needs Keras's TensorFlow backend: set "
            "KERAS_BACKEND=tensorflow before importing Keras. "
            f"Received: the backend {keras.backend.backend()!r}"
        )


def check_layer(layer: Any) -> keras.Layer:
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"`layer` must be a Keras layer. Received: layer={layer!r}")
    return layer


def symbolic(x: Any) -> Any:
    """A `KerasTensor` like the tensor or array `x`. Anything else is returned as it is."""
    if not (tf.is_tensor(x) or isinstance(x, keras.KerasTensor) or hasattr(x, "__array__")):
        return x
    dtype = keras.backend.standardize_dtype(x.dtype)
    return keras.KerasTensor(tuple(x.shape), dtype, ragged=is_ragged(x))


def is_ragged(x: Any) -> bool:
    return isinstance(x, tf.RaggedTensor) or getattr(x, "ragged", False)


def last_open_axis(shape: Shape) -> int:
    """The last axis after the batch that has no fixed size, or 0. In a ragged batch, the steps."""
    return max((axis for axis, size in enumerate(shape) if size is None), default=0)


def split_shape(shape: Shape) -> tuple[Shape, Shape]:
    """The axes of the rows and steps, and those of one step."""
    first = max(last_open_axis(shape), 1) + 1
    return tuple(shape[:first]), tuple(shape[first:])


class StepLayer(keras.Layer):
    """A layer over the steps of a ragged batch, or of a padded one with a mask."""

    # Keras would apply this to a ragged output, and fail, so it is kept aside for `_penalise`.
    activity_regularizer = None

    def __init__(self, **kwargs: Any) -> None:
        check_backend(self)
        super().__init__(**kwargs)
        self.supports_masking = True
        # On a GPU, Keras would compile the whole step, again for each new total length.
        self.supports_jit = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activity_regularizer":
            name, value = "_step_regularizer", keras.regularizers.get(value)
        super().__setattr__(name, value)

    def _features(self, shape: Shape, built_for: int | None = None) -> int:
        if len(shape) < 3 or shape[-1] is None:
            raise ValueError(
                f"The input of `{self.name}` must have shape [rows, steps, features], with a fixed "
                "number of features; `tf.ragged.constant` leaves the features ragged unless it is "
                f"given `ragged_rank=1`. Received: shape {tuple(shape)}"
            )
        if built_for not in (None, shape[-1]):
            raise ValueError(
                f"The input of `{self.name}` must have the {built_for} features that it was built "
                f"for, on the last axis. Received: shape {tuple(shape)}"
            )
        return shape[-1]

    def _penalise(self, outputs: tf.Tensor | tf.RaggedTensor) -> None:
        """Add the activity loss of the real steps, over the number of rows."""
        if self._step_regularizer is not None:
            ragged = isinstance(outputs, tf.RaggedTensor)
            values = outputs.flat_values if ragged else outputs
            loss = self._step_regularizer(tf.cast(values, accumulator(values.dtype)))
            rows = outputs.nrows() if ragged else tf.shape(outputs)[0]
            self.add_loss(tf.math.divide_no_nan(loss, tf.cast(rows, loss.dtype)))

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> keras.KerasTensor:
        shape = self.compute_output_shape(keras.tree.map_structure(lambda x: x.shape, inputs))
        ragged = is_ragged(keras.tree.flatten(inputs)[0])
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self._step_regularizer)
        return {**super().get_config(), "activity_regularizer": regularizer}


class KernelLayer(StepLayer):
    """A `StepLayer` with a kernel, a bias and an activation, configured as Conv1D's are."""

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
        """The kernel's axes after the first two are the outputs."""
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
                shape=shape[2:],
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )

    def _activate(self, outputs: tf.RaggedTensor) -> tf.RaggedTensor:
        values = outputs.flat_values
        if self.bias is not None:
            values = values + tf.convert_to_tensor(self.bias)
        outputs = outputs.with_flat_values(self.activation(values))
        self._penalise(outputs)
        return outputs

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
