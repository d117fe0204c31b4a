"""`scaling.py [convolutions] [trees] [lstm]`: time and peak memory for each step, as sizes grow."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "1"  # only this allocator keeps a peak

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import workloads
from racing import step_of
from timing import header, row, seconds
from with_tensorflow import ours
from workloads import SEQUENCES, TREES, normal

from tfops import layers, raw

MILLION, WIDTH = 10**6, 128
TREE_OPS = {
    "tree_coding": lambda x, parents, w: raw.tree_coding(x, parents, w, None, w),
    "tree_pool, three_way": lambda x, parents, _: raw.tree_pool(x, parents, "three_way"),
    "tree_parent": lambda x, parents, _: raw.tree_parent(x, parents),
}


def measure(
    name: str, lengths: np.ndarray, parents: np.ndarray | None = None
) -> tuple[float, float]:
    w, total = workloads.arrays(name, 0)["w"], lengths.sum()
    features = w.shape[1 if name in SEQUENCES else 0]
    arrays = {"x": normal(total, features), "g": normal(total, w.shape[-1]), "w": w}
    run = ours(name)({**arrays, "splits": np.cumsum([0, *lengths]), "parents": parents})
    return cost(run, total)


def cost(run: Callable[[], Any], total: int, runs: int = 51) -> tuple[float, float]:
    """Microseconds and peak kilobytes for each step."""
    run()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    times = [seconds(run) for _ in range(3 if total > 10**5 else runs)]
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
    return 1e6 * np.median(times) / total, peak / 1e3 / total


def on_one_tree(op: Callable[..., Any], parents: np.ndarray) -> tuple[float, float]:
    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None], tf.int32)])
    def step(x: tf.Tensor, parents: tf.Tensor) -> Any:
        weights = tf.constant(normal(WIDTH, 2, WIDTH))
        with tf.GradientTape() as tape:
            tape.watch([x, weights])
            nodes = tf.RaggedTensor.from_row_lengths(x, [tf.size(parents)])
            y = op(nodes, nodes.with_values(parents), weights)
            loss = tf.nn.l2_loss(getattr(y, "values", y))
        return tape.gradient(loss, [x, weights])

    inputs = tf.constant(normal(len(parents), WIDTH)), tf.constant(parents)
    return cost(lambda: step(*inputs), len(parents))


def shapes(count: int) -> dict[str, np.ndarray]:
    chain = np.arange(-1, count - 1, dtype="int32")
    return {"A star": np.minimum(chain, 0), "A chain": chain}


def convolutions() -> None:
    header("Workload", "1x, us a step", "100x, us a step", "Ratio", "100x, kB a step")
    for name in [*SEQUENCES, *TREES]:
        layout = workloads.layout(name, 0)
        lengths, parents = np.diff(layout["splits"]), layout.get("parents", [])
        (small, _), (large, peak) = (
            measure(name, np.tile(lengths, n), np.tile(parents, n)) for n in (1, 100)
        )
        row(name, small, large, large / small, peak)
    header("A million steps, as", "Workload", "us a step", "kB a step")
    lengths = np.insert(np.diff(workloads.row_splits("reviews")), 32, MILLION)
    row("One row among short ones", "reviews", *measure("reviews", lengths))
    for label, parents in shapes(MILLION).items():
        row(label, "ast_depth4", *measure("ast_depth4", np.array([MILLION]), parents))


def trees() -> None:
    header("Op", "Tree", "10,000 nodes, us a node", "A million, us a node", "A million, kB a node")
    for name, op in TREE_OPS.items():
        for label, parents in shapes(MILLION).items():
            row(name, label, on_one_tree(op, parents[:10_000])[0], *on_one_tree(op, parents))


def lstm() -> None:
    layer = layers.TreeLSTM(WIDTH)
    layer.build([(None, None, WIDTH), (None, None)])

    def chain(count: int) -> list[tf.RaggedTensor]:
        parents = tf.ragged.range([-1], [count - 1])
        return [parents.with_values(normal(count, WIDTH)), parents]

    header("TreeLSTM on a chain", "1,000 nodes, ms", "10,000, ms", "Ratio", "Ratio of peak memory")
    for label, training in [("Training", True), ("Inference", False)]:
        step = step_of(layer, training, chain(1))
        short, long = (n * np.array(cost(partial(step, chain(n)), n, 5)) for n in (1000, 10_000))
        row(label, short[0] / 1e3, long[0] / 1e3, *long / short)


if __name__ == "__main__":
    for table in (convolutions, trees, lstm):
        if table.__name__ in sys.argv[1:] or not sys.argv[1:]:
            table()
