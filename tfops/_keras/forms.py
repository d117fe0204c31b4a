"""Telling from its calls whether a layer will get ragged or padded batches.

Keras decides in `compile` whether XLA gets the whole model, and has often made only symbolic calls
by then. Their tensors lose the flag `ragged` after most layers, so a padded batch needs a sign too.
"""

import enum
from typing import Any

import keras

from tfops._keras.quirks.history import attached_mask, upstream
from tfops._keras.quirks.masks import comes_later, mask_of
from tfops._keras.quirks.sublayers import walk
from tfops._keras.shapes import is_ragged, is_tensor
from tfops._keras.sources import makes_mask


class Form(enum.IntEnum):
    """What is known of a layer's input. A higher value overrides a lower one."""

    UNKNOWN = 0
    PADDED = 1  # there is a mask, or a fixed number of steps
    RAGGED = 2  # some tensor is, or was computed from one that is


class KnowsForm(keras.Layer):
    """A layer that keeps the highest `Form` of its calls."""

    _form = Form.UNKNOWN

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        if self._form is not Form.RAGGED:
            self._read_form(list(filter(is_tensor, keras.tree.flatten((args, kwargs)))), kwargs)
        return outputs

    def _form_changed(self) -> None:
        pass

    def _read_form(self, tensors: list[Any], kwargs: dict[str, Any]) -> None:
        symbolic = list(filter(comes_later, tensors))
        before, operations = upstream(symbolic, stop=lambda x: isinstance(x, KnowsForm))
        holders = [x for x in operations if isinstance(x, keras.Layer)] + [self] * bool(symbolic)
        layers = [x for holder in holders for _, x in walk(holder)]
        form = max(x._form for x in [self, *operations] if isinstance(x, KnowsForm))
        if any(map(is_ragged, tensors + before)):
            form = Form.RAGGED
        elif form is Form.UNKNOWN:
            masked = any(attached_mask(x) is not None for x in before)
            masked = masked or any(map(makes_mask, layers))
            form = Form.PADDED if masked or _is_padded(tensors, kwargs) else form
        # Tell layers in wrappers and inner models too: their inputs have no history to read.
        for layer in [self, *layers]:
            if isinstance(layer, KnowsForm) and form > layer._form:
                layer._form = form
                layer._form_changed()


def _is_padded(tensors: list[Any], kwargs: dict[str, Any]) -> bool:
    if all(None not in tuple(x.shape)[1:] for x in tensors):
        return True
    masks = [x for name, x in kwargs.items() if name.endswith("mask")]
    masks += [mask_of(x) for x in tensors if not comes_later(x)]
    return any(map(is_tensor, keras.tree.flatten(masks)))
