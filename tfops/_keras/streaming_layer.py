"""The base of the convolutions that can take a row one piece at a time."""

from typing import Any

import keras

from tfops._keras.filter_layer import FilterLayer
from tfops._keras.private import masks_of
from tfops._keras.shapes import Shape, is_nested
from tfops._keras.step_layer import is_pair
from tfops._keras.steps import Steps


class StreamingLayer(FilterLayer):
    """Adds `initial_state` and `return_state` to the base class that follows it.

    `_compute` gets both, and gives what a raw op gives for them, before the bias.
    """

    def _keep_state(self, return_state: bool, steps: int) -> None:
        """The state has that many `steps`."""
        self.return_state, self._state_steps = bool(return_state), steps
        if return_state:
            self._check_streams()
            self._has_steps = (True, False)

    def _check_streams(self) -> None:
        """Raise unless the layer's window allows a state."""
        raise NotImplementedError

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None, initial_state: Any = None
    ) -> Any:
        if initial_state is not None:  # beside a second tensor, Keras passes no mask
            mask = keras.tree.pack_sequence_as(inputs, masks_of(inputs, [mask]))
        options = {"initial_state": initial_state, "return_state": self.return_state}
        return self._run(inputs, mask, training, **options)

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        if not self.return_state:
            return super()._restore(self._activate(outputs), steps)
        return [super()._restore(self._activate(outputs[0]), steps), outputs[1]]

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        mask = super().compute_mask(inputs, mask)
        return [mask, None] if self.return_state else mask

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = (*self._output_rows(input_shape), *self._activated(self._outputs).shape[1:])
        *outer, _, features = input_shape[0] if is_pair(input_shape) else input_shape
        return [shape, (*outer, self._state_steps, features)] if self.return_state else shape

    def _output_rows(self, input_shape: Any) -> Shape:
        """The shape of the outputs, without the features."""
        raise NotImplementedError

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None, initial_state: Any = None
    ) -> Any:
        if initial_state is not None:
            self._check_streams()
            self._note_checks(self._checks_values(inputs, initial_state=initial_state))
        found, x = super().compute_output_spec(inputs), keras.tree.flatten(inputs)[0]
        if not self.return_state:
            return found
        return [found[0], keras.KerasTensor(found[1].shape, x.dtype, ragged=is_nested(x))]
