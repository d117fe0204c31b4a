"""Keras applies `activity_regularizer` itself, to masked steps too, and fails on ragged outputs.

It does so after `call`, unless the attribute reads None by then.
"""

import contextvars
from typing import Any

import keras

_APPLIED: contextvars.ContextVar[Any] = contextvars.ContextVar("tfops_activity", default=None)


class OwnActivityLoss(keras.Layer):
    """A layer that may apply its `activity_regularizer` itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _APPLIED.set(None)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _APPLIED.reset(token)

    @property
    def activity_regularizer(self) -> Any:
        return None if _APPLIED.get() is self else self._regularizer

    @activity_regularizer.setter
    def activity_regularizer(self, value: Any) -> None:
        self._regularizer = keras.regularizers.get(value)

    def _take_regularizer(self) -> Any:
        """The regularizer, which Keras then leaves alone in this call."""
        _APPLIED.set(self)
        return self._regularizer
