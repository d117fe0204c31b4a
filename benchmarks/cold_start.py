"""Time the first 300 batches, compiling included, beside padded `conv1d`; then watch the memory."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import time
from pathlib import Path

import numpy as np
import with_tensorflow
import workloads


def cold_start(name: str) -> None:
    contenders = [with_tensorflow.ours(name), with_tensorflow.usual(name)]
    totals = np.zeros(2)
    for batch in range(300):
        arrays = workloads.arrays(name, batch)
        for i, prepare in enumerate(contenders):
            start = time.perf_counter()
            run = prepare(arrays)
            if batch:  # the first `prepare` traces, which counts; later ones only convert and pad
                start = time.perf_counter()
            run()
            totals[i] += time.perf_counter() - start
    ours, padded = totals
    print(f"{name}: tfops {ours:.1f} s, padded conv1d {padded:.1f} s ({padded / ours:.1f}x)")


def resident_megabytes() -> float:
    """Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory() -> None:
    """Batches of 8 to 32 rows, each through a sequence and a tree convolution."""
    rng, readings = np.random.default_rng(0), []
    contenders = {name: with_tensorflow.ours(name) for name in ("sentences", "ast_depth2")}
    pools = {name: [workloads.arrays(name, batch) for batch in range(32)] for name in contenders}
    for batch in range(5000):
        for name, prepare in contenders.items():
            arrays = pools[name][batch % 32]
            first, rows = rng.integers(32), rng.integers(8, 33)
            splits = arrays["splits"][first : first + rows + 1]
            steps = slice(splits[0], splits[-1])
            cut = {key: arrays[key][steps] for key in ("x", "g", "parents") if key in arrays}
            prepare({**arrays, **cut, "splits": splits - splits[0]})()
        readings.append(resident_megabytes())
    medians = np.median(np.reshape(readings, (5, -1)), 1)
    print("Resident MB, median of each 1,000 batches:", *(f"{x:.0f}" for x in medians))


if __name__ == "__main__":
    for workload in workloads.SEQUENCES:
        cold_start(workload)
    memory()
