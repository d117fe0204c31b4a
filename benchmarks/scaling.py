"""Time and peak tensor memory for each step, at 100 times a workload and on lopsided shapes."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from typing import Any

import numpy as np
import tensorflow as tf
import workloads
from timing import header, row, seconds
from with_tensorflow import ours, released
from workloads import SEQUENCES, TREES, normal

MILLION = 10**6


def measure(
    contender: Any, name: str, lengths: np.ndarray, parents: np.ndarray | None = None
) -> tuple[float, float]:
    """Microseconds and peak kilobytes for each step."""
    w, total = workloads.arrays(name, 0)["w"], lengths.sum()
    features = w.shape[1 if name in SEQUENCES else 0]
    arrays = {"x": normal(total, features), "g": normal(total, w.shape[-1]), "w": w}
    run = contender(name)({**arrays, "splits": np.cumsum([0, *lengths]), "parents": parents})
    run()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    times = [seconds(run) for _ in range(3 if total > 10**5 else 51)]
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
    return 1e6 * np.median(times) / total, peak / 1e3 / total


def main() -> None:
    header("Workload", "Version", "1x, us a step", "100x, us a step", "Ratio", "100x, kB a step")
    for name in [*SEQUENCES, *TREES]:
        layout = workloads.layout(name, 0)
        lengths, parents = np.diff(layout["splits"]), layout.get("parents", [])
        for version, contender in [("tfops", ours), ("0.1.0", released)]:
            (small, _), (large, peak) = (
                measure(contender, name, np.tile(lengths, n), np.tile(parents, n)) for n in (1, 100)
            )
            row(name, version, small, large, large / small, peak)
    header("A million steps, as", "Workload", "us a step", "kB a step")
    lengths = np.insert(np.diff(workloads.row_splits("reviews")), 32, MILLION)
    row("One row among short ones", "reviews", *measure(ours, "reviews", lengths))
    chain = np.arange(-1, MILLION - 1, dtype="int32")
    for label, parents in [("A star", np.minimum(chain, 0)), ("A chain", chain)]:
        row(label, "ast_depth4", *measure(ours, "ast_depth4", np.array([MILLION]), parents))


if __name__ == "__main__":
    main()
