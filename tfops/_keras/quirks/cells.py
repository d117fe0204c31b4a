"""What `keras.layers.RNN` expects of a cell, which a wrapper around one must pass on."""

import inspect
from typing import Any

import keras


def pass_for_cell(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """So that `RNN` takes a wrapped cell, and a stateful layer can be reset."""
    for name in ("state_size", "output_size", "get_initial_state", "reset_state"):
        if hasattr(layer, name):
            setattr(wrapper, name, getattr(layer, name))


# `RNN` draws a cell's dropout masks before a sequence, and drops them after it, only if the cell is
# of this class. It has no public name.
_KeepsDropoutMasks: Any = inspect.getmro(keras.layers.LSTMCell)[-2]


class CellWrapper(_KeepsDropoutMasks):
    """A wrapper whose `layer`, if it is a cell, keeps one dropout mask for a whole sequence."""

    layer: keras.Layer

    def get_dropout_mask(self, step_input: Any) -> None:
        rows = keras.ops.shape(step_input)[0]
        for cell in self._cells():
            units = keras.tree.flatten(cell.state_size)[0]
            state = keras.ops.zeros((rows, units), step_input.dtype)
            if isinstance(cell, _KeepsDropoutMasks):
                cell.get_dropout_mask(step_input)
                cell.get_recurrent_dropout_mask(state)
            step_input = state  # as large as the input of the next cell in a stack

    def get_recurrent_dropout_mask(self, step_input: Any) -> None:
        """`get_dropout_mask` draws both."""

    def reset_dropout_mask(self) -> None:
        for cell in self._cells():
            if isinstance(cell, _KeepsDropoutMasks):
                cell.reset_dropout_mask()
                cell.reset_recurrent_dropout_mask()

    def reset_recurrent_dropout_mask(self) -> None:
        """`reset_dropout_mask` drops both."""

    def _cells(self) -> list[keras.Layer]:
        if isinstance(self.layer, keras.layers.StackedRNNCells):
            return self.layer.cells
        return [self.layer] if isinstance(self.layer, _KeepsDropoutMasks) else []
