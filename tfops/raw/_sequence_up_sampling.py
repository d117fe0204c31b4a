"""Repeating each step of a row."""

import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host, sizes, widened
from tfops._core.op import Op
from tfops._core.packing import pick
from tfops._core.room import ragged_op
from tfops._core.rows import slots_of
from tfops.raw._growth import Growth, Rows, lengthening
from tfops.raw._windows import MAX_REACH, Window, reads_in


@ragged_op
def sequence_up_sampling(
    x: tf.RaggedTensor, size: int = 2, like: tf.RaggedTensor | None = None
) -> tf.RaggedTensor:
    """Keras's `UpSampling1D` on each innermost row alone.

    Args:
        x: `[rows, (steps), ...]`, or nested rows, of any dtype.
        size: How many times each step is repeated.
        like: Ragged rows whose lengths the result takes, each at most `steps * size + size - 1`. A
            shorter one cuts the row's end, and a longer one adds zeros. Its values aren't read.

    Returns:
        `[rows, (steps * size), ...]`, or the rows of `like`.

    >>> x, like = tf.ragged.constant([[1, 2], [3]]), tf.ragged.constant([[0, 0, 0], [0, 0]])
    >>> tfops.raw.sequence_up_sampling(x, 2, like).to_list()
    [[1, 1, 2], [3, 3]]
    """
    repeat = _repeat_all if like is None else _repeat_like
    return repeat(checks.ragged("x", x), like, growth=repeating(size))


def repeating(size: int) -> Growth:
    size = checks.integer("size", size, 1, MAX_REACH)
    return Growth(Window(size, 0, size, 1), 0, size - 1)


@lengthening
def _repeat_all(x: tf.Tensor, _: Rows, long: Rows, window: Window) -> tf.Tensor:
    """Repeat every step. When no row is cut short, this doesn't need the splits."""
    x = checks.after(long.total, x)
    if not x.dtype.is_floating:
        return on_host(_copies)(x, long.total, size=window.stride)
    return Op(_copies, _sum_of_copies)(x, layout=(long.total,), size=window.stride)


def _copies(x: tf.Tensor, total: tf.Tensor, *, size: int) -> tf.Tensor:
    copies = tf.tile(tf.expand_dims(x, 1), [1, size] + [1] * (x.shape.rank - 1))
    return tf.reshape(copies, [total, *sizes(x)[1:]])


def _sum_of_copies(g: tf.Tensor, x: tf.Tensor, total: tf.Tensor, *, size: int) -> tf.Tensor:
    copies = tf.reshape(widened(g), [tf.shape(x)[0], size, *sizes(x)[1:]])
    return tf.cast(tf.reduce_sum(copies, 1), x.dtype)


@lengthening
def _repeat_like(x: tf.Tensor, short: Rows, long: Rows, window: Window) -> tf.Tensor:
    return pick(x, _sources(short, long, window.stride))


@on_host
def _sources(short: Rows, long: Rows, size: int) -> tf.Tensor:
    """The step that each slot repeats, or the number of steps for a zero."""
    slots = slots_of(*long)
    reads = reads_in(short.splits, slots, slots.step // size)
    return reads.indices(reads.anchor, short.total)
