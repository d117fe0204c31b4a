"""Moving between a padded batch and its real steps."""

import tensorflow as tf

from tfops.raw._kernel import with_gradient
from tfops.raw._ladder import pad_to
from tfops.raw._rows import splits_of, with_innermost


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
        self._count = tf.reduce_sum(tf.cast(mask, tf.int32))
        self._places = tf.where(mask, self._kept_before[:-1], self._count)
        sources = tf.range(tf.size(mask)) * tf.cast(mask, tf.int32)
        self._sources = tf.math.unsorted_segment_sum(sources, self._places, self._count + 1)[:-1]

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        if not values.dtype.is_floating:
            return tf.gather(values, self._sources)
        return with_gradient(
            lambda x: (tf.gather(x, self._sources), ()), lambda g, _: self.unpack(g), values
        )

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Masked steps get zeros."""

        def forward(x: tf.Tensor) -> tuple[tf.Tensor, tuple[()]]:
            return tf.gather(pad_to(x, self._count + 1), self._places), ()

        return with_gradient(forward, lambda g, _: self.pack(g), values)

    def pack_rows(self, x: tf.RaggedTensor) -> tf.RaggedTensor:
        splits = tf.gather(self._kept_before, x.nested_row_splits[-1])
        return with_innermost(x, self.pack(x.flat_values), splits)
