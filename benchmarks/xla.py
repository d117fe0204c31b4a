"""Each op, compiled and plain, forward and backward over 1,000 batches, from before its trace."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import sys

import numpy as np
import with_tensorflow
import workloads
from timing import header, row, seconds

import tfops

BATCHES = 1000
NAMES = [
    "reviews",
    "sentences",
    "groups8",
    "depthwise",
    "window_max",
    "ast_depth2",
    "max_pool",
    "conv512",
    "v2_g2_last",
]


def measure(name: str) -> tuple[float, float]:
    """Sequences and trees have new lengths in each batch. The values are drawn once."""
    first = workloads.arrays(name, 0)
    values = {key: np.tile(first[key], (4, 1)) for key in "xg" if "splits" in first}
    contenders = {mode: with_tensorflow.ours(name) for mode in (True, False)}
    totals = dict.fromkeys(contenders, 0.0)
    for batch in range(BATCHES):
        layout = workloads.layout(name, batch)
        arrays = {**first, **layout}
        splits = {"x": layout.get("splits"), "g": layout.get("output_splits", layout.get("splits"))}
        for key in values:
            if (name, key) != ("max_pool", "g"):
                arrays[key] = values[key][: splits[key][-1]]
        for mode, prepare in contenders.items():
            if batch == 0:  # the first `prepare` traces; later ones only convert the arrays
                tfops.set_xla(mode)
                totals[mode] += seconds(prepare, arrays)
            totals[mode] += seconds(prepare(arrays))
    return totals[True], totals[False]


if __name__ == "__main__":
    header("Workload", "Compiled, s", "Plain, s", "Plain over compiled")
    for name in sys.argv[1:] or NAMES:
        compiled, plain = measure(name)
        row(name, compiled, plain, plain / compiled)
