"""What Keras's own functions know and don't pass on, read from the call that is in progress.

This feeds errors and reported figures alone. It never chooses what a model computes.
"""

import inspect
from collections.abc import Iterator
from typing import Any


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


def arguments_of(*functions: str) -> dict[str, Any]:
    return next(_calls_of(*functions), {})


def fit_has_class_weight() -> bool:
    """Whether `fit` was given `class_weight`, which a loss can't tell from sample weights."""
    return arguments_of("fit", "train_on_batch", "evaluate").get("class_weight") is not None
