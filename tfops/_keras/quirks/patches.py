"""Settings that a wrapped layer has only while its wrapper is calling it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tfops._keras.quirks.copying import is_graph
from tfops._keras.quirks.sublayers import walk
from tfops._keras.wrapper import unwrapped

_LOCK = threading.Lock()
# For each patched attribute: its own value, and the number of calls that need the patch.
_PATCHES: dict[tuple[keras.Layer, str], tuple[Any, int]] = {}


@contextlib.contextmanager
def _patched(layers: Iterable[keras.Layer], name: str, value: Any) -> Iterator[None]:
    """Calls in several threads may overlap, so the last one to end restores the attribute."""
    keys = [(layer, name) for layer in layers]
    with _LOCK:
        for key in keys:
            own, calls = _PATCHES.get(key, (getattr(*key), 0))
            _PATCHES[key] = (own, calls + 1)
            setattr(*key, value)
    try:
        yield
    finally:
        with _LOCK:
            for key in keys:
                own, calls = _PATCHES.pop(key)
                if calls > 1:
                    _PATCHES[key] = (own, calls - 1)
                else:
                    setattr(*key, own)


@contextlib.contextmanager
def passing_masks(layer: keras.Layer) -> Iterator[None]:
    """Keras 3.16's recurrent layers and models handle masks, but say that they don't."""
    kinds, inside = (keras.layers.RNN, keras.layers.Bidirectional), [x for _, x in walk(layer)]
    recurrent = [x for x in inside if isinstance(unwrapped(x), kinds)]
    model = [layer] if isinstance(layer, keras.Sequential) or is_graph(layer) else []
    # A rerun in the backward pass would come after the patch has ended, and lose the masks.
    no_rerun = without_remat(inside if recurrent and layer not in recurrent else [])
    with _patched(recurrent + model, "supports_masking", True), no_rerun:
        yield


def is_rematerialised(layer: keras.Layer) -> bool:
    """A layer made under `RematScope` runs again in the backward pass, after any scope has ended.

    It keeps the mode in `_remat_mode`. The mode "activations" runs only the activation again.
    """
    return getattr(getattr(layer, "_remat_mode", None), "mode", "activations") != "activations"


def without_remat(layers: Iterable[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    with _LOCK:
        found = [x for x in layers if is_rematerialised(x) or (x, "_remat_mode") in _PATCHES]
    return _patched(found, "_remat_mode", None)
