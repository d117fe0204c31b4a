"""What Keras's own functions know and don't pass on, read from the call that is in progress."""

import inspect
from typing import Any

import keras


def _arguments_of(*functions: str) -> dict[str, Any]:
    """Those of the innermost of Keras's `functions` that is running in this thread."""
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "keras" and frame.f_code.co_name in functions:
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


def predicting() -> bool:
    """Whether Keras is tracing a step of its own for inference, which nobody will export."""
    return bool(_arguments_of("predict", "predict_on_batch", "evaluate", "test_on_batch"))
