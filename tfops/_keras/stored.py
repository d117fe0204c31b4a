"""Refusals that a model from an older file is spared, so that it still computes what it did."""

import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar

import tensorflow as tf

T = TypeVar("T")
KEY = "tfops_format"
FORMAT = 2  # a config without `KEY` has format 1


class Stored:
    """A layer, loss or metric that knows whether its config came from a file of format 1."""

    _format = FORMAT

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        made = super().from_config({k: v for k, v in config.items() if k != KEY})  # type: ignore[misc]
        made._format = config.get(KEY, 1)
        return made


def refuse(owner: Stored, message: str) -> None:
    """Raise `ValueError`. If `owner` has format 1, warn and return."""
    if owner._format > 1:
        raise ValueError(message)
    warnings.warn(
        f"{message}. This model was saved before tfops 0.4.0, so it goes on as it did, and its "
        "results may be wrong. Build the corrected model, and load the weights into it.",
        stacklevel=2,
    )


def checked(owner: Stored, strict: Callable[[], T], lenient: Callable[[], T], rule: str) -> T:
    """`strict()`, which checks that values follow the `rule`. Format 1 gets `lenient()`."""
    if owner._format > 1:
        return strict()
    if tf.executing_eagerly():
        try:
            return strict()
        except tf.errors.InvalidArgumentError as error:
            if rule not in error.message:
                raise
    refuse(owner, rule if tf.executing_eagerly() else f"{rule}, which a graph leaves unchecked")
    return lenient()
