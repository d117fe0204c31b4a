"""Callbacks learn from a metric's `_direction` whether higher is better."""

from typing import Any

import keras


def pass_direction(wrapper: Any, metric: keras.Metric, rises: bool) -> None:
    if rises or hasattr(metric, "_direction"):
        wrapper._direction = getattr(metric, "_direction", "up")
