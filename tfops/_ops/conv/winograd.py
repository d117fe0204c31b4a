"""Winograd's minimal filtering: a sequence convolution with about half the multiplications.

A tile of `m` outputs reads `n = m + size - 1` steps. With three small matrices it is
`A [(B steps) @ (G filter)]`, which takes `n` matrix products where the direct way takes `m * size`.
Tiles start afresh in each row, so rows never mix.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016, arXiv:1509.09308.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfops._core.indexing import sizes
from tfops._core.kernel import Gather, Place, Source, kernel
from tfops._core.precision import exact_float32
from tfops._core.rows import lengths_of, slots_of, splits_of, spread
from tfops._core.sums import norms
from tfops._core.tracing import shared
from tfops._ops.mixing import mix
from tfops._ops.window import Reads, Window

SIZES = (3, 4, 5)
TILE = 4
FEWEST_CHANNELS = 64  # with fewer, the transforms cost more than the products they save
SPREAD = 32.0  # the most by which the norms of steps of a like size differ
BLOCK = 384  # tiles at a time
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)


def overhead(window: Window, channels: tuple[int, int], dtype: tf.DType) -> float | None:
    """The `saving` from which tiles are faster, or None where they mustn't be used.

    They multiply rounding errors several times, which is too much for half precision and for a
    GPU's TensorFloat-32. They also let a step change the last bits of earlier outputs, so windows
    that must not see the future stay direct.
    """
    suits = (
        window.size in SIZES
        and window.reads_every_step
        and window.dilation == 1
        and window.down > 0
        and dtype == tf.float32
        and min(channels) >= FEWEST_CHANNELS
        and exact_float32()
    )
    # Transforming the filter, and the fixed cost of the extra ops.
    return 1000 + 4e7 / (channels[0] * channels[1]) if suits else None


def saving(splits: tf.Tensor, window: Window) -> tf.Tensor:
    """How many products of a step and one tap tiles save. Their transforms count as a quarter."""
    steps, tiles = (tf.cast(x, tf.float32) for x in (splits[-1], tf.reduce_sum(_row_tiles(splits))))
    return steps * window.size - 1.25 * tiles * (TILE + window.size - 1)


@shared
def safe(filter: tf.Tensor, x: tf.Tensor, g: tf.Tensor | None = None) -> tf.Tensor:
    """Whether the rounding of tiles stays unseen in the forward pass, or with `g` the backward.

    A tile spreads the error of its largest step over all its results. That is harmless among
    equals, but would show beside zeros, a huge value or a NaN. So the steps must be of a like size,
    and so must the taps. In the filter's gradient each feature stands alone, and a sample of the
    steps shows whether a large one could be hiding a spike in the others.
    """
    taps = tf.reshape(filter, [sizes(filter)[0], -1])
    compared = [taps, x]
    if g is not None:
        compared += [g, *(tf.transpose(y[:: tf.shape(y)[0] // 64 + 1]) for y in (x, g))]
    lengths = [norms(tf.stop_gradient(y)) for y in compared]
    full = tf.reduce_mean(tf.cast(tf.equal(taps, 0), tf.float32)) < 0.001
    return tf.reduce_all([full, *(tf.reduce_all(tf.reduce_max(n) < SPREAD * n) for n in lengths)])


def forward(x: Source, filter: tf.Tensor, splits: tf.Tensor, *, window: Window) -> tf.Tensor:
    return _forward(x, filter, splits, tf.constant(window.start))


def backward(
    g: tf.Tensor, x: Source, filter: tf.Tensor, splits: tf.Tensor, *, window: Window
) -> list[tf.Tensor]:
    return _backward(g, x, filter, splits, tf.constant(window.start))


# These take the window as tensors, so that one trace serves every size.
@shared
def _forward(x: Source, filter: tf.Tensor, splits: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    filter, reads = mix(_matrix("G", sizes(filter)[0]), filter), _reads(splits)
    tiles = _tiles(x, reads, start, sizes(filter)[0])
    place = Place(_tiles(x, reads, 0, TILE).indices, x.total)
    return _tiled_conv.map([tiles], filter, place=place, block=BLOCK)[0]


@shared
def _backward(
    g: tf.Tensor, x: Source, filter: tf.Tensor, splits: tf.Tensor, start: tf.Tensor
) -> list[tf.Tensor]:
    """The input's gradient is `g` under the mirrored filter. The filter's shares its tiles."""
    size, reads = sizes(filter)[0], _reads(splits)
    mirrored = tf.reverse(_matrix("G", size), [1])
    tiles = [
        _tiles(Source.of(g), reads, 1 - size - start, size + (TILE - 1)),
        _tiles(x, reads, 0, TILE),
    ]
    place = Place(tiles[1].indices, x.total)
    d_x, d_filter = _tiled_conv_gradient.map(
        tiles, mix(mirrored, filter), summed=True, place=place, block=BLOCK
    )
    return [d_x, mix(mirrored, d_filter, transpose=True)]


@kernel()
def _tiled_conv(tiles: tf.Tensor, filter: tf.Tensor) -> tf.Tensor:
    size = sizes(filter)[0] - (TILE - 1)
    return mix(_matrix("A", size), mix(_matrix("B", size), tiles) @ filter)


@kernel()
def _tiled_conv_gradient(g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor) -> list[tf.Tensor]:
    size = sizes(filter)[0] - (TILE - 1)
    A, g = _matrix("A", size), mix(_matrix("B", size), g)
    return [
        mix(A, tf.matmul(g, filter, transpose_b=True)),
        tf.matmul(mix(A, x, transpose=True), g, transpose_a=True),
    ]


def _matrix(name: str, size: Any) -> Any:
    """One of `_matrices`, for a size that may be a tensor."""
    if not tf.is_tensor(size):
        return _matrices(size)[name]
    table = np.zeros([max(SIZES) + 1, len(_POINTS) + 1, len(_POINTS) + 1])
    shapes = np.zeros([len(table), 2], "int32")
    for known in SIZES:
        rows, columns = shapes[known] = _matrices(known)[name].shape
        table[known, :rows, :columns] = _matrices(known)[name]
    return tf.slice(tf.gather(table, size), [0, 0], tf.gather(shapes, size))


@functools.cache
def _matrices(size: int) -> dict[str, np.ndarray]:
    """A, G and B, from evaluating polynomials at `_POINTS` and at infinity (Toom-Cook)."""
    n = TILE + size - 1

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: n - 1], terms, increasing=True), np.eye(terms)[-1]])

    return {"A": evaluate(TILE).T, "G": evaluate(size), "B": np.linalg.inv(evaluate(n)).T}


def _row_tiles(splits: tf.Tensor) -> tf.Tensor:
    return (lengths_of(splits) + (TILE - 1)) // TILE


def _reads(splits: tf.Tensor) -> Reads:
    """Where each tile starts."""
    row_tiles = _row_tiles(splits)
    tiles = slots_of(splits_of(row_tiles), tf.reduce_sum(row_tiles))
    lengths = spread(lengths_of(splits), tiles.row)
    return Reads(tiles.step * TILE, tf.gather(splits, tiles.row), lengths)


def _tiles(x: Source, reads: Reads, first: Any, count: Any) -> Gather:
    """`[count, tiles, channels]`: the `count` steps from `first` on, for each tile."""
    return Gather(x, reads.indices(reads.steps(tf.range(first, first + count)), x.total), axis=1)
