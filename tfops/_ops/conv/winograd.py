"""Winograd's minimal filtering: a sequence convolution with about half the multiplications.

A tile of `m` outputs reads `n = m + size - 1` steps. With three small matrices it is
`A [(B steps) @ (G filter)]`, which takes `n` matrix products where the direct way takes `m * size`.
Tiles start afresh in each row, so rows never mix.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016, arXiv:1509.09308.
"""

import functools

import numpy as np
import tensorflow as tf

from tfops._core.kernel import kernel
from tfops._core.op import Op
from tfops._core.precision import exact_float32
from tfops._core.rows import grouped_slots, lengths_of, splits_of, spread
from tfops._ops.conv.window import Reads, Window

TILE = 4
FEWEST_CHANNELS = 64  # with fewer, the transforms cost more than the products they save
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)


def suits(filter: tf.Tensor, window: Window) -> bool:
    """Whether tiles are both faster and accurate enough.

    They multiply rounding errors several times, which is too much for half precision and for a
    GPU's TensorFloat-32. They also let a step change the last bits of earlier outputs, so windows
    that must not see the future stay direct.
    """
    return (
        3 <= window.size <= 5
        and window.keeps_lengths
        and window.dilation == 1
        and window.down > 0
        and filter.dtype == tf.float32
        and min(filter.shape[1:]) >= FEWEST_CHANNELS
        and exact_float32()
    )


def convolve(x: tf.Tensor, splits: tf.Tensor, filter: tf.Tensor, window: Window) -> tf.Tensor:
    """Convolve the flat values `x`."""
    lengths = lengths_of(splits)
    row_tiles = (lengths + (TILE - 1)) // TILE
    slots, tiles = grouped_slots(x, splits, row_tiles, TILE)
    reads = Reads(tiles.step * TILE, tf.gather(splits, tiles.row), spread(lengths, tiles.row))
    places = tf.gather(splits_of(row_tiles), slots.row) * TILE + slots.step
    return Op(_tiled_conv, _tiled_conv_gradient).on_slots(
        x, filter, size=slots.size, keep=tf.shape(x)[0], layout=(reads, places), window=window
    )


@functools.cache
def _matrices(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B, from evaluating polynomials at `_POINTS` and at infinity (Toom-Cook)."""
    n = TILE + size - 1

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: n - 1], terms, increasing=True), np.eye(terms)[-1]])

    return evaluate(TILE).T, evaluate(size), np.linalg.inv(evaluate(n)).T


def _mix(matrix: np.ndarray, terms: list[tf.Tensor]) -> list[tf.Tensor]:
    """Multiply a list by `matrix`. Written out as sums, it fuses with the gathers around it."""
    return [
        tf.add_n([float(c) * term for c, term in zip(row, terms, strict=True) if abs(c) > 1e-9])
        for row in matrix
    ]


def _mix_filter(matrix: np.ndarray, filter: tf.Tensor) -> tf.Tensor:
    """`_mix` on the first axis of a small tensor, where one product compiles faster."""
    mixed = tf.constant(matrix, filter.dtype) @ tf.reshape(filter, [matrix.shape[1], -1])
    return tf.reshape(mixed, [len(matrix), *filter.shape[1:]])


def _tiles(x: tf.Tensor, reads: Reads, first: int, count: int) -> list[tf.Tensor]:
    """The `count` steps from `first` on, each as `[tiles, channels]`."""
    indices = reads.indices(reads.steps(first + np.arange(count)), x)
    return [tf.gather(x, column) for column in tf.unstack(indices, count, axis=1)]


def _outputs(
    A: np.ndarray, tiles: list[tf.Tensor], filters: tf.Tensor, places: tf.Tensor
) -> tf.Tensor:
    """Multiply the transformed tiles and filters, and lay the results end to end again."""
    products = [x @ w for x, w in zip(tiles, tf.unstack(filters), strict=True)]
    count = tf.shape(tiles[0])[0]
    indices = places % TILE * count + tf.minimum(places // TILE, count - 1)
    return tf.gather(tf.concat(_mix(A, products), 0), indices)


@kernel
def _tiled_conv(
    x: tf.Tensor, filter: tf.Tensor, reads: Reads, places: tf.Tensor, *, window: Window
) -> tf.Tensor:
    A, G, B = _matrices(window.size)
    tiles = _mix(B, _tiles(x, reads, window.start, len(B)))
    return _outputs(A, tiles, _mix_filter(G, filter), places)


@kernel
def _tiled_conv_gradient(
    g: tf.Tensor,
    x: tf.Tensor,
    filter: tf.Tensor,
    reads: Reads,
    places: tf.Tensor,
    *,
    window: Window,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The input's gradient is `g` under the mirrored filter. The filter's shares its tiles."""
    A, G, B = _matrices(window.size)
    mirrored = G[:, ::-1]
    g_tiles = _mix(B, _tiles(g, reads, 1 - window.size - window.start, len(B)))
    x_tiles = _mix(A.T, _tiles(x, reads, 0, TILE))
    d_x = _outputs(A, g_tiles, _mix_filter(mirrored, tf.transpose(filter, [0, 2, 1])), places)
    products = [tf.matmul(x, g, transpose_a=True) for x, g in zip(x_tiles, g_tiles, strict=True)]
    return d_x, _mix_filter(mirrored.T, tf.stack(products))
