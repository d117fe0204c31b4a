"""Sums over segments, by the fastest op that the place where they run allows."""

from typing import NamedTuple

import tensorflow as tf

from tfops._core import mode


class Segments(NamedTuple):
    """Item `i` belongs to the segment `ids[i]`. The id `count` is for items that have none.

    `order` lists the items by their ids.
    """

    ids: tf.Tensor
    order: tf.Tensor
    count: tf.Tensor

    def sums(self, x: tf.Tensor, *weights: tf.Tensor | None) -> list[tf.Tensor]:
        """For each of `weights`, which is `[items]` or None for ones: `[count, features]`."""
        now = mode.current()
        if now.portable or now.gpu or now.inside_xla:
            terms = (x if w is None else w[:, None] * x for w in weights)
            return [tf.math.unsorted_segment_sum(y, self.ids, self.count + 1)[:-1] for y in terms]
        # On a CPU it is faster to sort the items first, but XLA has no sum of sorted segments.
        x, ids = tf.gather(x, self.order), tf.gather(self.ids, self.order)
        terms = (x if w is None else tf.gather(w, self.order)[:, None] * x for w in weights)
        return [self._all(tf.math.segment_sum(y, ids)) for y in terms]

    def _all(self, sums: tf.Tensor) -> tf.Tensor:
        """`segment_sum` stops at the last id, which may be before or after the last segment."""
        sums = sums[: self.count]
        return tf.pad(sums, [[0, self.count - tf.shape(sums)[0]], [0, 0]])
