"""What `keras.layers.RNN` expects of a cell, which a wrapper around one must pass on."""

import keras


def pass_for_cell(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """So that `RNN` takes a wrapped cell, and a stateful layer can be reset."""
    for name in ("state_size", "output_size", "get_initial_state", "reset_state"):
        if hasattr(layer, name):
            setattr(wrapper, name, getattr(layer, name))


def reset_dropout(layer: keras.Layer) -> None:
    """A cell keeps its dropout masks until it is told, and `RNN` tells only Keras's own classes."""
    for reset in ("reset_dropout_mask", "reset_recurrent_dropout_mask"):
        if hasattr(layer, reset):
            getattr(layer, reset)()
