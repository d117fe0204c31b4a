"""Checking the values that a tree has for each node, without changing any."""

import reprlib
from typing import Any

import numpy as np

from tfops.trees import _structure


def as_array(values: Any) -> np.ndarray:
    """Convert to an array, in which strings stay Python objects.

    NumPy's own strings are all as wide as the longest, and lose any zeros at their ends.
    """
    level: Any = [values]
    while level and not any(isinstance(x, str | bytes) for x in level):
        level = level[0] if isinstance(level[0], list | tuple) else []
    if level:
        return np.array(values, object)
    array = np.asarray(values)
    return array.astype(object) if array.dtype.kind in "US" else array


def feature(name: Any, values: Any, count: int) -> Any:
    """Check and copy a feature. An array or a tensor becomes an array, and anything else a list."""
    if not isinstance(name, str):
        raise TypeError(f"The names in `features` must be strings. Received: {name!r}")
    try:
        array = as_array(values)
    except ValueError:  # vectors of unequal length
        array = np.array(None)
    # NumPy may turn numbers among strings into strings, so look at what was given.
    is_text = array.dtype == object and all(
        isinstance(x, str | bytes) for x in np.array(values, object).flat
    )
    if not (is_text or array.dtype.kind in "biuf") or not array.ndim:
        raise ValueError(
            f"`features[{name!r}]` must hold numbers or strings, with the same shape for each "
            f"node. Received: {reprlib.repr(values)}{_odd_one(values)}"
        )
    _structure.check_length(f"features[{name!r}]", array, count)
    return (
        np.array(values) if hasattr(values, "__array__") else exact(name, array, [values]).tolist()
    )


def _odd_one(values: Any) -> str:
    """Text for an error, naming the first node whose value is unlike node 0's, if any."""

    def kind(value: Any) -> Any:
        array = np.array(value, object)
        return array.shape, {(isinstance(x, str | bytes), x is None) for x in array.flat}

    if not isinstance(values, list | tuple):
        return ""
    odd = next((node for node, x in enumerate(values) if kind(x) != kind(values[0])), None)
    return "" if odd is None else f", in which node {odd} differs from node 0"


def exact(name: str, joined: np.ndarray, parts: list[Any]) -> np.ndarray:
    """Keep integers exact, where NumPy would join signed and unsigned ones as floats."""
    if joined.dtype != float or not joined.size:
        return joined
    whole = []
    for x in (x for part in parts for x in np.array(part, object).flat):
        if not isinstance(x, int | np.integer):
            return joined
        whole.append(int(x))
    if min(whole) < 0 and max(whole) >= 2**63:
        raise ValueError(
            f"The integers of the feature {name!r} must fit one type of 64 bits. "
            f"Received: {min(whole)} to {max(whole)}"
        )
    return np.array(whole, np.int64 if min(whole) < 0 else np.uint64).reshape(joined.shape)
