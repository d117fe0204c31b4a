"""A stopwatch, and Markdown tables."""

import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

ON_GPU = bool(tf.config.list_physical_devices("GPU"))


def seconds(run: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    run(*arguments, **options)
    if ON_GPU:  # where a call returns once its work is queued
        tf.test.experimental.sync_devices()
    return time.perf_counter() - start


def header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def row(*cells: Any) -> None:
    """Floats get three figures."""
    texts = [
        (f"{x:.0f}" if x >= 100 else f"{x:#.3g}") if isinstance(x, float) else x for x in cells
    ]
    print(f"| {' | '.join(map(str, texts))} |", flush=True)
