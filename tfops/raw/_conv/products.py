"""The three matrix products of a convolution, with or without groups.

`filter` is `[size, features of a group, filters]`, and `windows` is `[items, size, features]`.
Groups are multiplied apart. One filter that is zero outside its groups would be simpler, but zero
times another group's NaN is NaN.
"""

from typing import Any

import tensorflow as tf

from tfops._core.indexing import widened
from tfops._core.kernel import Gather, kernel
from tfops._core.sums import outer_total, total

BLOCK = 512  # items at a time, so that the groups are taken apart in the cache


def of_windows(windows: tf.Tensor | Gather, filter: tf.Tensor, groups: int) -> tf.Tensor:
    """`[items, filters]`: each window times the filter."""
    return _conv.map([windows], filter, **_options(filter, groups))[0]


def to_windows(y: tf.Tensor, filter: tf.Tensor, groups: int) -> tf.Tensor:
    """The transpose of `of_windows`."""
    [windows] = _conv_transpose.map([y], filter, **_options(filter, groups))
    return tf.reshape(windows, [-1, filter.shape[0], filter.shape[1] * groups])


def to_filter(windows: Gather, y: tf.Tensor | Gather, filter: tf.Tensor, groups: int) -> tf.Tensor:
    """The gradient of `filter`, if `y` is that of `of_windows`."""
    options = _options(filter, groups)
    return _conv_outer.map([windows, y], filter, joined=0, **options)[0]


def transposed(filter: tf.Tensor, groups: int) -> tf.Tensor:
    """The filter that leads from the filters back to the features, tap by tap."""
    size, width, _ = filter.shape
    by_group = tf.transpose(tf.reshape(filter, [size, width, groups, -1]), [0, 3, 2, 1])
    return tf.reshape(by_group, [size, -1, groups * width])


def _options(filter: tf.Tensor, groups: int) -> dict[str, Any]:
    """Options for the kernel. On a GPU only depthwise sums gain from XLA, not products."""
    block = BLOCK if groups > 1 else None
    return {"groups": groups, "block": block, "pays_on_gpu": _is_depthwise(filter, groups)}


@kernel()
def _conv(windows: tf.Tensor, filter: tf.Tensor, *, groups: int) -> tf.Tensor:
    if _is_depthwise(filter, groups):
        return tf.cast(tf.reduce_sum(widened(windows) * widened(filter[:, 0]), 1), filter.dtype)
    return _joined(_apart(windows, groups) @ _matrices(filter, groups), 1)


@kernel()
def _conv_transpose(y: tf.Tensor, filter: tf.Tensor, *, groups: int) -> tf.Tensor:
    if _is_depthwise(filter, groups):
        return y[:, None] * filter[:, 0]
    windows = tf.matmul(_apart(y, groups), _matrices(filter, groups), transpose_b=True)
    return _joined(windows, filter.shape[0])


@kernel()
def _conv_outer(windows: tf.Tensor, y: tf.Tensor, filter: tf.Tensor, *, groups: int) -> tf.Tensor:
    if _is_depthwise(filter, groups):
        return tf.cast(total(widened(windows) * widened(y)[:, None])[:, None], y.dtype)
    if groups == 1:
        return tf.reshape(outer_total(_apart(windows, 1), y), filter.shape)
    sums = tf.matmul(_apart(windows, groups), _apart(y, groups), transpose_a=True)
    return tf.reshape(tf.transpose(sums, [1, 0, 2]), filter.shape)


def _is_depthwise(filter: tf.Tensor, groups: int) -> bool:
    return filter.shape[1:] == (1, groups)


def _matrices(filter: tf.Tensor, groups: int) -> tf.Tensor:
    """`[groups, size * features of a group, filters of a group]`, or with no groups a matrix."""
    return _apart(tf.reshape(filter, [-1, filter.shape[2]]), groups)


def _apart(x: tf.Tensor, groups: int) -> tf.Tensor:
    """`[items, ..., groups * width]` as `[groups, items, ... * width]`, or one group's matrix."""
    columns = x.shape[1:].num_elements() // groups
    if groups == 1:
        return x if x.shape.rank == 2 else tf.reshape(x, [-1, columns])
    x = tf.transpose(tf.reshape(x, [-1, groups, x.shape[-1] // groups]), [1, 0, 2])
    return tf.reshape(x, [groups, -1, columns])


def _joined(x: tf.Tensor, taps: int) -> tf.Tensor:
    """Undo `_apart`, as `[items, taps * groups * width]`."""
    if x.shape.rank == 2:
        return x
    groups, _, columns = x.shape
    x = tf.transpose(tf.reshape(x, [groups, -1, columns // taps]), [1, 0, 2])
    return tf.reshape(x, [-1, groups * columns])
