"""What Keras's own functions know and don't pass on, read from the call that is in progress.

These feed warnings and errors alone. They never choose what runs.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import keras


def _calls_of(*functions: str) -> Iterator[dict[str, Any]]:
    """The arguments of those of Keras's `functions` that run in this thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "").split(".")
        if module[0] == "keras" and "callbacks" in module:
            break  # code in a callback isn't part of the call that runs the callback
        if module[0] == "keras" and frame.f_code.co_name in functions:
            yield dict(frame.f_locals)
        frame = frame.f_back


def _arguments_of(*functions: str) -> dict[str, Any]:
    return next(_calls_of(*functions), {})


def running_models() -> list[keras.Model]:
    """The Functional and Sequential models whose `call` is in progress, innermost first."""
    owners = (arguments.get("self") for arguments in _calls_of("call"))
    return [x for x in owners if isinstance(x, keras.Model)]


def fit_has_class_weight() -> bool:
    """Whether `fit` was given `class_weight`, which a loss can't tell from sample weights."""
    return _arguments_of("fit", "train_on_batch", "evaluate").get("class_weight") is not None


def cloning_ragged_model() -> bool:
    """Whether `clone_model` is copying a ragged model. It gives the copy dense inputs."""
    inputs = getattr(_arguments_of("clone_model").get("model"), "inputs", None)
    return any(getattr(x, "ragged", False) for x in keras.tree.flatten(inputs))
