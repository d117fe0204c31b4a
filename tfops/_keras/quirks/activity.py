"""Keras applies `activity_regularizer` itself, to masked steps too, and fails on ragged outputs.

It skips that when the attribute reads None, so the regularizer is kept under another name.
"""

from typing import Any

import keras


class OwnActivityLoss(keras.Layer):
    """A layer that takes `activity_regularizer`, and applies it itself as `_step_regularizer`."""

    activity_regularizer = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activity_regularizer":
            name, value = "_step_regularizer", keras.regularizers.get(value)
        super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self._step_regularizer)
        return {**super().get_config(), "activity_regularizer": regularizer}
