"""Moving between a padded batch and its real steps."""

import tensorflow as tf

from tfops._core.ladder import pad_to
from tfops._core.op import Op
from tfops._core.rows import splits_of, with_innermost


def as_rows(x: tf.Tensor | tf.RaggedTensor) -> tf.RaggedTensor:
    """View `[rows, steps, ...]` as ragged rows of equal length."""
    if isinstance(x, tf.RaggedTensor):
        return x
    shape = tf.shape(x)
    values = tf.reshape(x, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))
    values.set_shape([None, *x.shape[2:]])
    splits = tf.range(shape[0] + 1) * shape[1]
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def as_padded(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undo `as_rows`: give flat `values` the rows and steps of `like`."""
    padded = tf.reshape(values, tf.concat([tf.shape(like)[:2], tf.shape(values)[1:]], 0))
    padded.set_shape([*like.shape[:2], *values.shape[1:]])
    return padded


class Packing:
    """Drops the flat steps where `mask` is false, and puts results back in their places.

    Each direction is a gather, and is the other's gradient.
    """

    def __init__(self, mask: tf.Tensor) -> None:
        mask = tf.reshape(mask, [-1])
        self._kept_before = splits_of(tf.cast(mask, tf.int32))
        count = tf.reduce_sum(tf.cast(mask, tf.int32))
        self._places = tf.where(mask, self._kept_before[:-1], count)
        sources = tf.range(tf.size(mask)) * tf.cast(mask, tf.int32)
        self._sources = tf.math.unsorted_segment_sum(sources, self._places, count + 1)[:-1]

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        if not values.dtype.is_floating:
            return tf.gather(values, self._sources)
        return _PACK(values, layout=(self._sources, self._places))

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Masked steps get zeros."""
        return _UNPACK(values, layout=(self._sources, self._places))

    def pack_rows(self, x: tf.RaggedTensor) -> tf.RaggedTensor:
        splits = tf.gather(self._kept_before, x.nested_row_splits[-1])
        return with_innermost(x, self.pack(x.flat_values), splits)


def _pack(x: tf.Tensor, sources: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, sources)


def _unpack(x: tf.Tensor, sources: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.gather(pad_to(x, tf.size(sources) + 1), places)


_PACK: Op = Op(_pack, lambda g, x, *layout: _UNPACK(g, layout=layout))
_UNPACK: Op = Op(_unpack, lambda g, x, *layout: _PACK(g, layout=layout))
