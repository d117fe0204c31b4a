"""What Keras's own functions know and don't pass on, read from the call that is in progress."""

import inspect
from typing import Any

import keras


def _arguments_of(*functions: str) -> dict[str, Any]:
    """Those of the innermost of Keras's `functions` that is running in this thread."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "").split(".")
        if module[0] == "keras" and "callbacks" in module:
            break  # what a callback does is its own affair
        if module[0] == "keras" and frame.f_code.co_name in functions:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def fit_has_class_weight() -> bool:
    """A loss gets those as sample weights like any others."""
    return _arguments_of("fit", "train_on_batch", "evaluate").get("class_weight") is not None


def cloning_ragged_model() -> bool:
    """`clone_model` gives the copy dense inputs, and leaves no other sign of that."""
    inputs = getattr(_arguments_of("clone_model").get("model"), "inputs", None)
    return any(getattr(x, "ragged", False) for x in keras.tree.flatten(inputs))


def in_keras_step() -> bool:
    """Whether Keras is running or tracing a step of its own, which nobody will export."""
    loops = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
    return bool(_arguments_of(*loops))
