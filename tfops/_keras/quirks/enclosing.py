"""Keeping a wrapped layer out of `Model.quantize`, without changing that layer.

Keras quantises every layer that it finds through the lists `_layers`. A layer that is taken off its
owner's list is still saved and checkpointed, but the owner has to report its state.
"""

from typing import Any

import keras

from tfops._keras.quirks.sublayers import walk


class Enclosing(keras.Layer):
    """A wrapper that Keras takes for a layer with no sublayers."""

    def _enclose(self, layer: keras.Layer) -> None:
        self.layer = layer
        self._layers.clear()

    @property
    def supports_jit(self) -> bool:
        return self._own_supports_jit and all(x.supports_jit for _, x in walk(self.layer))

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._own_supports_jit = value

    @property
    def variables(self) -> list[keras.Variable]:
        return super().variables + self.layer.variables

    @property
    def weights(self) -> list[keras.Variable]:
        return super().weights + self.layer.weights

    @property
    def metrics(self) -> list[keras.Metric]:
        return super().metrics + self.layer.metrics

    @keras.Layer.trainable.setter
    def trainable(self, value: Any) -> None:
        keras.Layer.trainable.fset(self, value)
        self.layer.trainable = value
