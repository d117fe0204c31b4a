"""Letting a layer read other values for some of its weights, with all else as usual.

`StatelessScope` is the only way to do that without assigning. Its methods, `original_scope` and
`collect_losses` aren't documented.
"""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf


class Substitution(keras.StatelessScope):
    """A scope in which some variables read as other values.

    A plain `StatelessScope` also swallows assignments, which freezes dropout seeds and RNN state,
    drops activity losses and hides an enclosing scope. This one passes on the assignments, shows
    the enclosing scope, and keeps the losses in `losses` for the wrapper to add as its own.
    """

    def __init__(self, values: Iterable[tuple[keras.Variable, tf.Tensor]]) -> None:
        super().__init__(values, collect_losses=True, initialize_variables=False)

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self.__exit__(None, None, None)
        try:
            variable.assign(value)
        finally:
            self.__enter__()

    def add_loss(self, loss: tf.Tensor) -> None:
        # A copy: a layer reports the very tensors that it added, and this one is the wrapper's.
        self.losses.append(tf.identity(loss))


class OnlyIf(Substitution):
    """A scope whose losses, and assignments to floats, count only if `condition` is true."""

    def __init__(self, condition: tf.Tensor) -> None:
        super().__init__([])
        self._condition = condition

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if value.dtype.is_floating:
            old = self.get_current_value(variable)
            old = tf.convert_to_tensor(variable.value if old is None else old)
            value = tf.where(self._condition, value, tf.cast(old, value.dtype))
        super().add_update((variable, value))

    def add_loss(self, loss: tf.Tensor) -> None:
        self.losses.append(tf.where(self._condition, loss, tf.zeros_like(loss)))
