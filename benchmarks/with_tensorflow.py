"""The contenders that run on TensorFlow: tfops, the usual way, and the floor.

Each takes a workload's name and returns `prepare(arrays)`, which converts one batch and returns a
function that runs forward and backward on it. That gives the output, then the gradients.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import workloads
from workloads import GROUPED, IMAGES, KERNELS, SEQUENCES, TREES, WINDOWS

from tfops import raw

Arrays = dict[str, np.ndarray]
Prepare = Callable[[Arrays], Callable[[], Any]]


def traced(
    step: Callable[..., Any], inputs: Callable[[Arrays], list[Any]], open_axes: list[int]
) -> Prepare:
    """Trace `step` once, with the first `open_axes[i]` axes of its i-th input unknown."""
    function = None

    def prepare(arrays: Arrays) -> Callable[[], Any]:
        nonlocal function
        tensors = [tf.constant(x) for x in inputs(arrays)]
        if function is None:
            specs = [
                tf.TensorSpec([None] * count + x.shape[count:], x.dtype)
                for x, count in zip(tensors, open_axes, strict=True)
            ]
            function = tf.function(step, autograph=False).get_concrete_function(*specs)
        return lambda: function(*tensors)

    return prepare


def trained(forward: Callable[..., tf.Tensor], sources: int) -> Callable[..., Any]:
    """`step(g, *inputs)`: the output, and the gradients of the first `sources` inputs."""

    def step(g: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs[:sources])
            output = forward(*inputs)
        return [output, *map(tf.convert_to_tensor, tape.gradient(output, inputs[:sources], g))]

    return step


def pick(*keys: str) -> Callable[[Arrays], list[Any]]:
    return lambda arrays: [arrays[key] for key in keys]


def pick_padded(arrays: Arrays) -> list[Any]:
    g = workloads.padded(arrays["g"], arrays.get("output_splits", arrays["splits"]))
    weights = [arrays["w"]] if "w" in arrays else []
    return [g, workloads.padded(arrays["x"], arrays["splits"]), *weights]


def ours(name: str) -> Prepare:
    def rows(values: tf.Tensor, splits: tf.Tensor) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)

    def sequence(x: tf.Tensor, w: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        size, w = w.shape[0], tf.reshape(w, [-1, w.shape[-1]])
        options = {"context_length": size, "context_start": -(size // 2)}
        options |= {"groups": GROUPED[name]} if name in GROUPED else {}
        return raw.sequence_conv(rows(x, splits), w, **options).values

    def tree(x: tf.Tensor, w: tf.Tensor, parents: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        nodes, parents = rows(x, splits), rows(parents, splits)
        return raw.ragged_tree_conv(nodes, parents, w, max_depth=TREES[name][3]).values

    def spectral(x: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        return raw.spectral_norm(x, u, v).weight

    def shuffle(x: tf.Tensor) -> tf.Tensor:
        layout = "channels_last" if name.endswith("_last") else "channels_first"
        return raw.shuffle_channel(x, IMAGES[name][1], data_format=layout)

    def windows(x: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        kind, size, stride = WINDOWS[name]
        return raw.sequence_window_pool(rows(x, splits), size, stride, pool_type=kind).values

    if name in WINDOWS:
        return traced(trained(windows, 1), pick("g", "x", "splits"), [1, 1, 1])
    if name in SEQUENCES or name in GROUPED:
        return traced(trained(sequence, 2), pick("g", "x", "w", "splits"), [1, 1, 0, 1])
    if name in TREES:
        return traced(trained(tree, 2), pick("g", "x", "w", "parents", "splits"), [1, 1, 0, 1, 1])
    if name in KERNELS:
        return traced(trained(spectral, 1), pick("g", "x", "u", "v"), [0] * 4)
    return traced(trained(shuffle, 1), pick("g", "x"), [1, 1])


def usual(name: str) -> Prepare:
    """Keras's padded ops; a padded gather of children, or segment sums; reshape and transpose."""

    def conv1d(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        return tf.nn.conv1d(x, w, 1, "SAME")

    def grouped(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        """What `DepthwiseConv1D` and `Conv1D(groups=)` run."""
        if w.shape[1] == 1:
            return keras.ops.depthwise_conv(x, tf.transpose(w, [0, 2, 1]), padding="same")
        return keras.ops.conv(x, w, padding="same")

    def windows(x: tf.Tensor) -> tf.Tensor:
        kind, size, stride = WINDOWS[name]
        return (keras.ops.max_pool if kind == "max" else keras.ops.average_pool)(x, size, stride)

    def gather_children(x: tf.Tensor, w: tf.Tensor, children: Any, weights: Any) -> tf.Tensor:
        members = tf.gather(x, children, batch_dims=1)
        return tf.einsum("bnfk,fko->bno", tf.matmul(members, weights, transpose_a=True), w)

    def segment_sums(x: tf.Tensor, w: tf.Tensor, parent: tf.Tensor, p: tf.Tensor) -> tf.Tensor:
        depth, total = TREES[name][3], tf.shape(x)[0]
        left, right, top, plain, scaled = 0.0, 0.0, x, x, x * p
        for side in np.arange(1, depth) / depth:
            plain, scaled = (
                tf.math.unsorted_segment_sum(y, parent, total) for y in (plain, scaled)
            )
            left, top = left + side * scaled, top + (1 - side) * plain
            right = right + side * plain - side**2 * scaled
        joined = tf.concat([left, right, top], 1)
        return joined @ tf.reshape(tf.transpose(w, [1, 0, 2]), [joined.shape[1], -1])

    def spectral(x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        matrix = tf.reshape(x, [x.shape[0], -1])
        v = tf.stop_gradient(tf.math.l2_normalize(tf.linalg.matvec(matrix, u, transpose_a=True)))
        pushed = tf.linalg.matvec(matrix, v)
        return x / tf.reduce_sum(tf.stop_gradient(tf.math.l2_normalize(pushed)) * pushed)

    def shuffle(x: tf.Tensor) -> tf.Tensor:
        shape, groups = IMAGES[name]
        if name.endswith("_last"):
            moved = tf.transpose(tf.reshape(x, [-1, groups, shape[-1] // groups]), [0, 2, 1])
        else:
            split = tf.reshape(x, [-1, groups, shape[1] // groups, shape[2] * shape[3]])
            moved = tf.transpose(split, [0, 2, 1, 3])
        return tf.reshape(moved, tf.shape(x))

    if name in SEQUENCES:
        return traced(trained(conv1d, 2), pick_padded, [2, 2, 0])
    if name in GROUPED:
        return traced(trained(grouped, 2), pick_padded, [2, 2, 0])
    if name in WINDOWS:
        return traced(trained(windows, 1), pick_padded, [2, 2])
    if name in TREES and TREES[name][3] == 2:
        step = trained(gather_children, 2)
        return traced(step, lambda a: pick_padded(a) + padded_children(a), [2, 2, 0, 3, 3])
    if name in TREES:
        step = trained(segment_sums, 2)
        return traced(step, lambda a: [a["g"], a["x"], a["w"], *flat_links(a)], [1, 1, 0, 1, 1])
    if name in KERNELS:
        return traced(trained(spectral, 1), pick("g", "x", "u"), [0] * 3)
    return traced(trained(shuffle, 1), pick("g", "x"), [1, 1])


def floor(name: str) -> Prepare:
    """The three uncompiled products of the same size, or else a copy of the input and of `g`."""

    def products(g: tf.Tensor, x: tf.Tensor, w: tf.Tensor) -> Any:
        return x @ w, tf.matmul(g, w, transpose_b=True), tf.matmul(x, g, transpose_a=True)

    def widened(a: Arrays) -> list[Any]:
        w = a["w"].reshape(-1, a["w"].shape[-1])
        return [a["g"], workloads.normal(len(a["x"]), len(w)), w]

    if name not in SEQUENCES and name not in TREES:
        return traced(lambda *x: [tf.raw_ops.DeepCopy(x=y) for y in x], pick("g", "x"), [1, 1])
    return traced(products, widened, [1, 1, 0])


def flat_links(a: Arrays) -> list[np.ndarray]:
    """Each node's flat parent (-1 for a root) and its position `p`. Peers get these for free."""
    begin = np.repeat(a["splits"][:-1], np.diff(a["splits"]))
    parent = np.where(a["parents"] < 0, -1, a["parents"] + begin)
    rank, siblings = _ranks(parent)
    p = np.where(siblings > 1, rank / np.maximum(siblings - 1, 1), 0.5)
    return [parent, p.astype("float32")[:, None]]


def padded_children(a: Arrays) -> list[np.ndarray]:
    """`[trees, nodes, 1 + most children]` members of each window, and their three weights."""
    parent, p = flat_links(a)
    mask = workloads.step_mask(a["splits"])
    tree, node = np.nonzero(mask)
    child, rank = parent >= 0, _ranks(parent)[0]
    members = np.zeros((*mask.shape, rank[child].max() + 2), "int32")
    weights = np.zeros((*members.shape, 3), "float32")
    members[tree, node, 0], weights[tree, node, 0, 2] = node, 1
    place = (tree[child], a["parents"][child], rank[child] + 1)
    members[place] = node[child]
    weights[place] = np.concatenate([p / 2, (1 - p / 2) / 2, np.full_like(p, 0.5)], 1)[child]
    return [members, weights]


def _ranks(parent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order, rank = np.argsort(parent, kind="stable"), np.empty_like(parent)
    rank[order] = np.arange(len(parent)) - np.searchsorted(parent[order], parent[order])
    return rank, np.bincount(parent + 1)[parent + 1]
