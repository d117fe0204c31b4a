"""k-max pooling (Kalchbrenner et al., arXiv:1404.2188): choosing slots, then reading them."""

import math

import tensorflow as tf

from tfops._core.indexing import on_host, sizes
from tfops._core.op import Op
from tfops._core.precision import widened
from tfops._core.rows import as_matrix, lengths_of, over_rows, row_of, with_features

MAX_K = 2**16
MOST_PADDING = 16  # times the input and the output. With more, sorting is the faster.


@over_rows
def top_k(x: tf.Tensor, splits: tf.Tensor, *, k: int, pad_value: str) -> tf.Tensor:
    values = as_matrix(x)
    cells = _cells(tf.stop_gradient(values), splits, k)
    picked = Op(_pick, _put_back)(values, layout=(cells,), pad_value=float(pad_value))
    return with_features(picked, x)


def _cells(x: tf.Tensor, splits: tf.Tensor, k: int) -> tf.Tensor:
    """`[rows, k, features]`: the chosen entries of the flattened `x`, or of a step after it."""
    total, features = sizes(x)
    x = widened(x)
    keys = tf.where(tf.equal(x, x), x, tf.constant(math.inf, x.dtype))  # so that a NaN shows
    width, lopsided = _width(splits, total, k)
    slots = tf.cond(
        lopsided, lambda: _by_sorting(keys, splits, k), lambda: _by_padding(keys, splits, k, width)
    )
    slots = tf.reshape(slots, [-1, features, k])
    # A short row's choices run on into the slots after it.
    slots = tf.cast(-tf.math.top_k(-slots, k).values, tf.int64)
    inside = tf.cast(slots < tf.cast(splits[1:], tf.int64)[:, None, None], tf.int64)
    slots = inside * slots + (1 - inside) * tf.cast(total, tf.int64)
    return tf.transpose(slots, [0, 2, 1]) * features + tf.range(features, dtype=tf.int64)


@on_host
def _width(splits: tf.Tensor, total: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    width = tf.reduce_max(tf.concat([lengths_of(splits), [k]], 0))
    rows, wide, steps = (tf.cast(n, tf.float32) for n in (tf.size(splits) - 1, width, total))
    return width, rows * wide > MOST_PADDING * (steps + rows * k)


def _by_padding(keys: tf.Tensor, splits: tf.Tensor, k: int, width: tf.Tensor) -> tf.Tensor:
    """`top_k` is stable, so a real -inf comes before the padding."""
    # Not `tf.pad`, whose value TensorFlow 2.18's `vectorized_map` replaces with 0.
    extended = tf.concat([keys, tf.constant(-math.inf, keys.dtype, [1, keys.shape[1]])], 0)
    padded = tf.gather(extended, _first_slots(splits, width, tf.shape(keys)[0]))
    steps = tf.math.top_k(tf.transpose(padded, [0, 2, 1]), k, sorted=True).indices
    return splits[:-1, None, None] + steps


def _by_sorting(keys: tf.Tensor, splits: tf.Tensor, k: int) -> tf.Tensor:
    """Sort each feature by value, then by row. A row's own slots then hold its steps by rank."""
    total = tf.shape(keys)[0]
    by_value = tf.math.top_k(tf.transpose(keys), total).indices
    by_row = tf.math.top_k(-tf.gather(row_of(splits, total), by_value), total).indices
    ranked = tf.transpose(tf.gather(by_value, by_row, batch_dims=1))
    ranked = tf.concat([ranked, tf.fill([1, keys.shape[1]], total)], 0)
    return tf.transpose(tf.gather(ranked, _first_slots(splits, k, total)), [0, 2, 1])


@on_host
def _first_slots(splits: tf.Tensor, count: tf.Tensor | int, total: tf.Tensor) -> tf.Tensor:
    """`[rows, count]`, with `total` after the end of a row."""
    slots = splits[:-1, None] + tf.range(count)
    return tf.where(slots < splits[1:, None], slots, total)


def _pick(x: tf.Tensor, cells: tf.Tensor, *, pad_value: float) -> tf.Tensor:
    padding = tf.fill([x.shape[1]], tf.constant(pad_value, x.dtype))
    return tf.gather(tf.concat([tf.reshape(x, [-1]), padding], 0), cells)


def _put_back(g: tf.Tensor, x: tf.Tensor, cells: tf.Tensor, *, pad_value: float) -> tf.Tensor:
    size = (tf.shape(x, tf.int64)[:1] + 1) * x.shape[1]
    placed = tf.scatter_nd(tf.reshape(cells, [-1, 1]), tf.reshape(g, [-1]), size)
    return tf.reshape(placed, [-1, x.shape[1]])[:-1]
