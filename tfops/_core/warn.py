"""Warnings that point at the user's own line, however deep in Keras they arise."""

import inspect
import warnings

LIBRARIES = ("tfops", "keras", "tensorflow")


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
