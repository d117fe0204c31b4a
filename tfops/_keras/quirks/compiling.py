"""With a GPU, Keras compiles a model's whole step unless a layer's `supports_jit` is false."""

import keras


def keep_uncompiled(layer: keras.Layer) -> None:
    """XLA would compile the step again for each new total length."""
    layer.supports_jit = False
