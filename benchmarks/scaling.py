"""Time and peak memory for each step, as the workload grows and on lopsided shapes. Linux only."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import ctypes
import re
import time
from pathlib import Path

import numpy as np
import with_tensorflow
import workloads
from workloads import SEQUENCES, TREES, normal

MILLION = 10**6


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def report(name: str, label: str, lengths: np.ndarray, parents: np.ndarray | None = None) -> None:
    w, total = workloads.arrays(name, 0)["w"], lengths.sum()
    features = w.shape[1 if name in SEQUENCES else 0]
    arrays = {"x": normal(total, features), "g": normal(total, w.shape[-1]), "w": w}
    run = with_tensorflow.ours(name)(
        {**arrays, "splits": np.cumsum([0, *lengths]), "parents": parents}
    )
    run()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # hand freed memory back, so that the peak shows it
    Path("/proc/self/clear_refs").write_text("5")  # reset this process's peak
    before, times = memory("VmRSS"), []
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    microseconds, kilobytes = (
        1e6 * np.median(times) / total,
        (memory("VmHWM") - before) / 1e3 / total,
    )
    print(f"| {name} | {label} | {total:,} | {microseconds:.1f} | {kilobytes:.1f} |", flush=True)


def main() -> None:
    print("| Workload | Size | Steps | Microseconds a step | Peak kB a step |\n" + "|---" * 5 + "|")
    for name in [*SEQUENCES, *TREES]:
        arrays = workloads.arrays(name, 0)
        lengths = np.diff(arrays["splits"])
        for times in (1, 10, 100):
            parents = np.tile(arrays["parents"], times) if name in TREES else None
            report(name, f"{times}x", np.tile(lengths, times), parents)
    short = np.diff(workloads.row_splits("reviews"))
    report("reviews", "a long row among short ones", np.insert(short, 32, MILLION))
    chain = np.arange(-1, MILLION - 1, dtype="int32")
    report("ast_depth4", "a star", np.array([MILLION]), np.minimum(chain, 0))
    report("ast_depth4", "a chain", np.array([MILLION]), chain)


if __name__ == "__main__":
    main()
