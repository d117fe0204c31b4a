"""Sums over segments, by the fastest op that the place where they run allows."""

from typing import NamedTuple

import tensorflow as tf

from tfops._core import mode
from tfops._core.indexing import on_host, scatter_sum
from tfops._core.rows import splits_of
from tfops._core.sums import CHUNK, unsorted_row_sums

Weights = tuple[tf.Tensor | None, ...]


class Segments(NamedTuple):
    """Item `i` belongs to the segment `ids[i]`. The id `count` is for items that have none.

    `order` lists the items by their ids, and no segment has more than `longest`.
    """

    ids: tf.Tensor
    order: tf.Tensor
    count: tf.Tensor
    longest: tf.Tensor

    def sums(self, x: tf.Tensor, *weights: tf.Tensor | None) -> list[tf.Tensor]:
        """For each of `weights`, which is `[items]` or None for ones: `[count, features]`."""
        if mode.current().straight:
            return self._in_chunks(x, weights)
        if mode.current().portable and len(weights) > 1:
            # OpenVINO 2026.5 gives wrong numbers if one branch gives several of these.
            return [y for w in weights for y in self.sums(x, w)]
        ways = (lambda: self._in_chunks(x, weights), lambda: self._at_once(x, weights))
        return tf.nest.flatten(tf.cond(self.longest > 2 * CHUNK, *ways))

    def _in_chunks(self, x: tf.Tensor, weights: Weights) -> list[tf.Tensor]:
        terms, layout = (x if w is None else w[:, None] * x for w in weights), self._sorted()
        return [unsorted_row_sums(y, *layout)[:-1] for y in terms]

    @on_host
    def _sorted(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Each item's place in `order`, and the splits of the segments there."""
        size = tf.size(self.order)
        lengths = scatter_sum(tf.ones_like(self.ids), self.ids, self.count + 1)
        return scatter_sum(tf.range(size), self.order, size), splits_of(lengths)

    def _at_once(self, x: tf.Tensor, weights: Weights) -> list[tf.Tensor]:
        if not mode.current().on_cpu:
            terms = (x if w is None else w[:, None] * x for w in weights)
            return [scatter_sum(y, self.ids, self.count + 1)[:-1] for y in terms]
        # On a CPU it is faster to sort the items first, but XLA has no sum of sorted segments.
        x, ids = tf.gather(x, self.order), tf.gather(self.ids, self.order)
        terms = (x if w is None else tf.gather(w, self.order)[:, None] * x for w in weights)
        return [_sorted_sum(y, ids, self.count + 1)[:-1] for y in terms]


def _sorted_sum(x: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`scatter_sum` of a matrix, for ascending `ids`."""
    sums = tf.math.segment_sum(x, ids)  # has no rows for segments after the last id
    sums = tf.pad(sums, [[0, count - tf.shape(sums)[0]], [0, 0]])
    sums.set_shape([None, x.shape[1]])
    return sums
