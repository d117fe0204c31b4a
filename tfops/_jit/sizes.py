"""Adding filler to a batch, up to one of a few sizes, and taking it off again."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import beside, first_rows, on_host, pad_to
from tfops._core.room import extended
from tfops._core.rows import lengths_of

LEAST_SLOTS, LEAST_WIDTH = 64, 8


def _ladder(least: int, ratio: float) -> np.ndarray:
    """Multiples of 8 from `least`, each at least `ratio` times the one before."""
    sizes = [least]
    while sizes[-1] < checks.MAX_STEPS:
        sizes.append(8 * int(np.ceil(sizes[-1] * ratio / 8)))
    return np.array(sizes, "int32")


# Five of these steps span a factor of 4, and filler takes about a seventh of the slots.
_FINE = _ladder(LEAST_SLOTS, 4 ** (1 / 5))
_DOUBLING, _COARSE = _ladder(LEAST_SLOTS, 2), _ladder(LEAST_SLOTS, 4)
_WIDTHS = _ladder(LEAST_WIDTH, 2)


def _rounded(sizes: tf.Tensor, ladder: np.ndarray) -> tf.Tensor:
    return tf.reduce_min(tf.where(sizes[..., None] <= ladder, ladder, ladder[-1]), -1)


@on_host
def slots_for(totals: Sequence[tf.Tensor], main: int, with_widths: bool) -> list[tf.Tensor]:
    """The number of slots for each total. Equal totals, as of inputs and labels, get the same.

    Each combination of sizes is compiled. So if there are several, the `main` total takes 3 sizes
    over a factor of 4, and any other takes 2.
    """
    sizes = tf.stack(totals)
    alike = tf.equal(sizes, sizes[main])
    alone = tf.reduce_all(alike) & (not with_widths)
    own = tf.where(alone, _rounded(sizes[main], _FINE), _rounded(sizes[main], _DOUBLING))
    return tf.unstack(tf.where(alike, own, _rounded(sizes, _COARSE)), len(totals))


def totals_of(x: tf.RaggedTensor) -> list[tf.Tensor]:
    """For each level of rows, from the outermost, the number of values that it divides."""
    inner = [on_host(lambda y: tf.size(y) - 1)(y) for y in x.nested_row_splits[1:]]
    return [*inner, tf.shape(x.flat_values)[0]]


def filled(x: tf.RaggedTensor, slots: Sequence[tf.Tensor]) -> tf.RaggedTensor:
    """`x` with that many `slots` at each level, once its row splits are known to be right."""
    # XLA can't sum filler into no rows, so a batch with none gets no filler.
    slots = [on_host(lambda n: n * tf.sign(tf.size(x.row_splits) - 1))(n) for n in slots]
    levels = zip(x.nested_row_splits, totals_of(x), strict=True)
    outer, *inner = (on_host(checks.row_splits)("inputs", *level) for level in levels)
    inner = [
        on_host(lambda y, n: extended(y, n + 1))(y, n) for y, n in zip(inner, slots, strict=False)
    ]
    values = beside(x.flat_values, pad_to)(x.flat_values, slots[-1])
    return tf.RaggedTensor.from_nested_row_splits(values, [outer, *inner], validate=False)


def trimmed(x: tf.RaggedTensor) -> tf.RaggedTensor:
    """Undo `filled`."""
    splits = [x.row_splits]
    for inner in x.nested_row_splits[1:]:
        splits.append(on_host(lambda y: y[: splits[-1][-1] + 1])(inner))
    total = on_host(lambda: tf.cast(splits[-1][-1], tf.int32))()
    values = beside(x.flat_values, first_rows)(x.flat_values, total)
    return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)


@on_host
def width_of(splits: tf.Tensor, rounded: bool, exact: bool) -> tf.Tensor:
    """An empty tensor whose shape tells XLA the longest row: rounded up, and as it is.

    A size that isn't asked for is 0, so that it causes no compilation.
    """
    if not (rounded or exact):
        return tf.zeros([0, 0, 0])
    longest = tf.cast(tf.reduce_max(tf.pad(lengths_of(splits), [[0, 1]])), tf.int32)
    return tf.zeros([_rounded(longest, _WIDTHS) if rounded else 0, longest if exact else 0, 0])
