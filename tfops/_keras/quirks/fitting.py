"""What `fit` and its callbacks know of a loss or a metric, and don't tell it."""

import inspect
from typing import Any

import keras


def fit_has_class_weight() -> bool:
    """Whether `fit` is training with a `class_weight` in this thread.

    A loss gets those as sample weights like any others, so only the call of `fit` can tell.
    """
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        if name in ("fit", "evaluate") and isinstance(frame.f_locals.get("self"), keras.Model):
            return frame.f_locals.get("class_weight") is not None
        frame = frame.f_back
    return False


def pass_direction(wrapper: Any, metric: keras.Metric, rises: bool) -> None:
    """Callbacks learn from a metric's `_direction` whether higher is better."""
    if rises or hasattr(metric, "_direction"):
        wrapper._direction = getattr(metric, "_direction", "up")
