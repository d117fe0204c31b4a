"""Keras applies `activity_regularizer` itself, to masked steps too, and fails on ragged outputs.

It does so in `__call__`, unless the attribute reads None at the time.
"""

import contextvars
from typing import Any

import keras

_HIDDEN: contextvars.ContextVar[Any] = contextvars.ContextVar("tfops_activity", default=None)


class OwnActivityLoss(keras.Layer):
    """A layer that may apply its `activity_regularizer` itself."""

    def _call_without_activity_loss(self, *args: Any, **kwargs: Any) -> Any:
        token = _HIDDEN.set(self)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _HIDDEN.reset(token)

    @property
    def activity_regularizer(self) -> Any:
        return None if _HIDDEN.get() is self else self._regularizer

    @activity_regularizer.setter
    def activity_regularizer(self, value: Any) -> None:
        self._regularizer = keras.regularizers.get(value)
