"""The base of the layers that wrap another."""

from typing import Any, Self

import keras


def check_layer(layer: Any) -> keras.Layer:
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"`layer` must be a Keras layer. Received: layer={layer!r}")
    return layer


def name_after(layer: keras.Layer, prefix: str, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with a default name by which `summary()` shows what is wrapped."""
    if options.get("name") is not None:
        return options
    count = keras.backend.get_uid(name := f"{prefix}_{check_layer(layer).name}") - 1
    return options | {"name": f"{name}_again_{count}" if count else name}


class Wrapper(keras.Layer):
    """Saves and restores `layer` with its own config."""

    layer: keras.Layer

    def get_config(self) -> dict[str, Any]:
        # In a file, Keras marks an object as shared once it meets it again. That mark would miss
        # this config, which is copied by then. So let it meet the layer twice here.
        keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = keras.saving.deserialize_keras_object(config["layer"])
        return super().from_config({**config, "layer": layer})


class Proxy(Wrapper):
    """A wrapper that is called, and built, with the arguments of its layer."""

    def get_build_config(self) -> dict[str, Any] | None:
        """The wrapped layer's config holds the shapes."""
        return {"built": True} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.build()


def unwrapped(layer: keras.Layer) -> keras.Layer:
    return unwrapped(layer.layer) if isinstance(layer, Proxy) else layer
