"""Grouping the steps of each row into inner rows, and joining those again, as layers."""

import functools
import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops import raw
from tfops._core import checks
from tfops._core.indexing import on_host
from tfops._keras import stored
from tfops._keras.base import register
from tfops._keras.private import masks_of
from tfops._keras.shapes import Shape, is_ragged, shapes_of, split_shape
from tfops._keras.step_layer import RowLayer, is_pair
from tfops._keras.steps import Steps
from tfops.raw._sequence_nest import NEST_RULE


@register
class SequenceNest(RowLayer):
    """Called on `[x, ids]`: nest each row, so that inner row `i` holds the steps with the id `i`.

    With a tokenizer's word ids, `SequencePool` then gives a vector for each word. Ids must not
    decrease within a row. A skipped id makes an empty inner row, and a step with -1 is dropped.
    An id must not come again after a -1, as it can for a tokenizer's pair of texts.

    Called on `[x, ids, like]`, it makes one inner row for each step of `like`, such as the words or
    their labels. A last word with no pieces is then kept, and a larger id is an error.

    Shapes:
        `[rows, steps, ...]` and integers `[rows, steps]`, both ragged or both padded, give ragged
        `[rows, (last id + 1), (steps), ...]`. A mask on either drops steps too. `like` is
        ragged or masked, `[rows, words, ...]`.

    >>> pieces, words = tf.constant([[9, 1, 2, 3, 0]]), tf.constant([[-1, 0, 0, 1, -1]])
    >>> tfops.layers.SequenceNest()([pieces, words]).to_list()
    [[[1, 2], [3]]]
    """

    _has_steps = (True,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args else kwargs.get("inputs")
        given = keras.tree.flatten(inputs[:2] if isinstance(inputs, list | tuple) else inputs)
        arrays = (x.flat for x in given if isinstance(x, np.ndarray) and x.dtype == object)
        if any(x is None for x in itertools.chain(given, *arrays)):
            raise TypeError(
                "`ids` must hold integers; put -1 where a tokenizer gives None. Received: a None"
            )
        return super().__call__(*args, **kwargs)

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        self.compute_output_shape(shapes_of(inputs))
        x, ids, *like = inputs
        ids, given = checks.same_steps("ids", ids, x, "`x`"), masks_of(inputs, mask)
        masks = [checks.same_steps("mask", y, x, "`x`") for y in given[:2] if y is not None]
        both = on_host(lambda: tf.cast(masks[0], tf.bool) & tf.cast(masks[-1], tf.bool))
        steps = Steps(x, both() if masks else None)
        words = self._steps(like[0], given[2], 2).rows if like else None
        if words is not None and not (steps.padded or is_ragged(like[0])):
            words = on_host(words.with_row_splits_dtype)(x.row_splits.dtype)
        return steps, {"ids": steps.select(ids), "like": words}

    def _compute(self, rows: tf.RaggedTensor, ids: Any = None, like: Any = None) -> tf.RaggedTensor:
        def dropping_first() -> tf.RaggedTensor:
            kept = Steps(rows, ids.with_flat_values(tf.not_equal(ids.flat_values, -1)))
            return raw.sequence_nest(kept.rows, kept.select(ids), like)

        strict = functools.partial(raw.sequence_nest, rows, ids, like)
        return stored.checked(self, strict, dropping_first, NEST_RULE)

    def _restore(self, outputs: tf.RaggedTensor, steps: Steps) -> tf.RaggedTensor:
        return on_host(outputs.with_row_splits_dtype)(tf.int64) if steps.padded else outputs

    def _can_keep_shapes(self) -> bool:
        return False

    def compute_output_shape(self, input_shape: Any) -> Shape:
        if (
            len(input_shape) not in (2, 3)
            or not is_pair(input_shape)
            or min(map(len, input_shape)) < 2
        ):
            raise ValueError(
                f"`{self.name}` must be called on [x, ids] or [x, ids, like], of shapes "
                "[rows, steps, ...], [rows, steps] and [rows, words, ...]. "
                f"Received: shapes {input_shape}"
            )
        outer, step = split_shape(input_shape[0])
        return (*outer[:-1], None, None, *step)

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return True


@register
class SequenceUnnest(RowLayer):
    """Join the inner rows of each row, which undoes `SequenceNest`.

    Shapes:
        Nested ragged `[rows, (inner rows), (steps), ...]`, of any dtype, gives ragged
        `[rows, (steps of all the inner rows), ...]`. Masked steps are dropped.

    >>> tfops.layers.SequenceUnnest()(tf.ragged.constant([[[1, 2], [], [3]], []])).to_list()
    [[1, 2, 3], []]
    """

    _has_steps = (True,)

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        if getattr(inputs, "ragged_rank", 0) < 2:
            raise self._not_nested(inputs.shape)
        return super()._read(inputs, mask)

    def _compute(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return raw.sequence_unnest(rows)

    def _not_nested(self, shape: Any) -> ValueError:
        return ValueError(
            f"The input of `{self.name}` must be ragged at two levels, with the shape "
            f"[rows, (inner rows), (steps), ...]. Received: shape {tuple(shape)}"
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        outer, step = split_shape(input_shape)
        if len(outer) < 3:
            raise self._not_nested(input_shape)
        return (*outer[:-2], None, *step)

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return True
