"""Winograd's minimal filtering: a sequence convolution with about half the multiplications.

A tile of `m` outputs reads `n = m + size - 1` steps. With three small matrices it is
`A [(B steps) @ (G filter)]`, which takes `n` matrix products where the direct way takes `m * size`.
Tiles start afresh in each row, so rows never mix.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016, arXiv:1509.09308.
"""

import functools

import numpy as np
import tensorflow as tf

from tfops._core.kernel import Gather, Place, Source, kernel
from tfops._core.precision import exact_float32
from tfops._core.rows import lengths_of, slots_of, splits_of, spread
from tfops._ops.conv.window import Reads, Window
from tfops._ops.mixing import mix

TILE = 4
FEWEST_CHANNELS = 64  # with fewer, the transforms cost more than the products they save
BLOCK = 384  # tiles at a time
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)


def overhead(window: Window, channels: tuple[int, int], dtype: tf.DType) -> float | None:
    """The `saving` from which tiles are faster, or None where they mustn't be used.

    They multiply rounding errors several times, which is too much for half precision and for a
    GPU's TensorFloat-32. They also let a step change the last bits of earlier outputs, so windows
    that must not see the future stay direct.
    """
    suits = (
        3 <= window.size <= 5
        and window.keeps_lengths
        and window.dilation == 1
        and window.down > 0
        and dtype == tf.float32
        and min(channels) >= FEWEST_CHANNELS
        and exact_float32()
    )
    # Transforming the filter, and the fixed cost of the extra ops.
    return 600 + 2e7 / (channels[0] * channels[1]) if suits else None


def saving(splits: tf.Tensor, window: Window) -> tf.Tensor:
    """How many products of a step and one tap tiles save. Their transforms count as a quarter."""
    steps, tiles = (tf.cast(x, tf.float32) for x in (splits[-1], tf.reduce_sum(_row_tiles(splits))))
    return steps * window.size - 1.25 * tiles * (TILE + window.size - 1)


def forward(x: Source, filter: tf.Tensor, splits: tf.Tensor, *, window: Window) -> tf.Tensor:
    _, G, B = _matrices(window.size)
    reads = _reads(splits)
    tiles = _tiles(x, reads, window.start, len(B))
    place = Place(_tiles(x, reads, 0, TILE).indices, x.total)
    return _tiled_conv.map([tiles], mix(G, filter), place=place, block=BLOCK)[0]


def backward(
    g: tf.Tensor, x: Source, filter: tf.Tensor, splits: tf.Tensor, *, window: Window
) -> list[tf.Tensor]:
    """The input's gradient is `g` under the mirrored filter. The filter's shares its tiles."""
    _, G, B = _matrices(window.size)
    mirrored = G[:, ::-1]
    reads = _reads(splits)
    tiles = [
        _tiles(Source(g), reads, 1 - window.size - window.start, len(B)),
        _tiles(x, reads, 0, TILE),
    ]
    place = Place(tiles[1].indices, x.total)
    d_x, d_filter = _tiled_conv_gradient.map(
        tiles, mix(mirrored, filter), summed=True, place=place, block=BLOCK
    )
    return [d_x, mix(mirrored.T, d_filter)]


@kernel()
def _tiled_conv(tiles: tf.Tensor, filter: tf.Tensor) -> tf.Tensor:
    A, _, B = _matrices(filter.shape[0] + 1 - TILE)
    return mix(A, mix(B, tiles) @ filter)


@kernel()
def _tiled_conv_gradient(g: tf.Tensor, x: tf.Tensor, filter: tf.Tensor) -> list[tf.Tensor]:
    A, _, B = _matrices(filter.shape[0] + 1 - TILE)
    g = mix(B, g)
    return [
        mix(A, tf.matmul(g, filter, transpose_b=True)),
        tf.matmul(mix(A.T, x), g, transpose_a=True),
    ]


@functools.cache
def _matrices(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B, from evaluating polynomials at `_POINTS` and at infinity (Toom-Cook)."""
    n = TILE + size - 1

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: n - 1], terms, increasing=True), np.eye(terms)[-1]])

    return evaluate(TILE).T, evaluate(size), np.linalg.inv(evaluate(n)).T


def _row_tiles(splits: tf.Tensor) -> tf.Tensor:
    return (lengths_of(splits) + (TILE - 1)) // TILE


def _reads(splits: tf.Tensor) -> Reads:
    """Where each tile starts."""
    row_tiles = _row_tiles(splits)
    tiles = slots_of(splits_of(row_tiles), tf.reduce_sum(row_tiles))
    lengths = spread(lengths_of(splits), tiles.row)
    return Reads(tiles.step * TILE, tf.gather(splits, tiles.row), lengths)


def _tiles(x: Source, reads: Reads, first: int, count: int) -> Gather:
    """`[count, tiles, channels]`: the `count` steps from `first` on, for each tile."""
    return Gather(x, reads.indices(reads.steps(first + np.arange(count)), x.total), axis=1)
