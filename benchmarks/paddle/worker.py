"""Time PaddlePaddle 1.8.5 on request, so that it can take turns with the other contenders.

Reads lines of `WORKLOAD BATCH [OUTPUT.npy]`, and answers each with the seconds for forward plus
backward. Paddle's own threads follow OMP_NUM_THREADS.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from paddle_ops import prepare

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import workloads


@functools.lru_cache(maxsize=8)
def build(name: str, batch: int) -> Callable[..., Any]:
    a = workloads.arrays(name, batch)
    if name in workloads.SEQUENCES:
        size = len(a["w"])
        inputs = {"X": a["x"], "Filter": a["w"].reshape(-1, a["w"].shape[-1])}
        attrs = {"contextLength": size, "contextStart": -(size // 2)}
        return prepare("sequence_conv", inputs, attrs, list(inputs), a["g"], a["splits"])
    if name in workloads.TREES:
        nodes, g = (workloads.padded(a[key], a["splits"]) for key in "xg")
        inputs = {"NodesVector": nodes, "EdgeSet": a["edges"], "Filter": a["w"][..., None]}
        attrs = {"max_depth": workloads.TREES[name][3]}
        return prepare("tree_conv", inputs, attrs, ["NodesVector", "Filter"], g[..., None])
    if name in workloads.KERNELS:
        inputs = {"Weight": a["x"], "U": a["u"], "V": a["v"]}
        return prepare("spectral_norm", inputs, {"dim": 0, "power_iters": 1}, ["Weight"], a["g"])
    attrs = {"group": workloads.IMAGES[name][1]}
    return prepare("shuffle_channel", {"X": a["x"]}, attrs, ["X"], a["g"])


if __name__ == "__main__":
    for line in sys.stdin:
        name, batch, *path = line.rstrip("\n").split(" ", 2)
        run = build(name, int(batch))
        start = time.perf_counter()
        results = run(fetch=bool(path))
        seconds = time.perf_counter() - start
        if path:
            np.save(path[0], results[0])
        print(seconds, flush=True)
