"""Time forward plus backward, and give tfops's time over each peer's."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import argparse
import importlib.util
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import with_tensorflow
import workloads
from timing import header, row, seconds

NOT_IN_PADDLE = [*workloads.GROUPED, *workloads.WINDOWS]
NAMES = [
    *workloads.SEQUENCES,
    *NOT_IN_PADDLE,
    *workloads.TREES,
    *workloads.KERNELS,
    *workloads.IMAGES,
]
PEERS = ["Paddle", "PyTorch", "usual TensorFlow", "floor"]
BATCHES = 8


class Paddle:
    """Paddle in its own interpreter. Its tree gradient sometimes crashes, so it restarts."""

    def __init__(self, python: str, threads: int) -> None:
        self._command = [python, Path(__file__).parent / "paddle" / "worker.py"]
        self._threads = dict.fromkeys(["OMP_NUM_THREADS", "FLAGS_paddle_num_threads"], str(threads))
        self._start()

    def _start(self) -> None:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._process = subprocess.Popen(
            self._command, env={**os.environ, **self._threads}, text=True, **pipes
        )

    def ask(self, line: str) -> float:
        for _ in range(5):
            print(line, file=self._process.stdin, flush=True)
            if answer := self._process.stdout.readline():
                return float(answer)
            errors = self.close()
            self._start()
        raise RuntimeError(f"Paddle failed on `{line}`:\n{errors}")

    def close(self) -> str:
        return self._process.communicate()[1]


def check_equal(peer: str, results: Any, expected: Any, arrays: dict[str, np.ndarray]) -> None:
    """Within 1e-5 of the largest value, on the real steps."""
    splits = [arrays.get("output_splits", arrays.get("splits")), arrays.get("splits"), None]
    for found, wanted, rows in zip(results, expected, splits, strict=False):
        found, wanted = np.asarray(found), np.asarray(wanted)
        if found.ndim > wanted.ndim:
            found = found[workloads.step_mask(rows)].reshape(wanted.shape)
        tolerance = 1e-5 * np.abs(wanted).max()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=peer)


def measure(name: str, paddle: list[Paddle], rounds: int) -> dict[str, float]:
    """Median milliseconds. In each round, every contender in turn runs the stream of batches."""
    contenders = {
        "tfops": with_tensorflow.ours,
        "usual TensorFlow": with_tensorflow.usual,
    }
    if importlib.util.find_spec("torch"):
        contenders["PyTorch"] = importlib.import_module("with_torch").pytorch
    contenders["floor"] = with_tensorflow.floor
    batches = [workloads.arrays(name, batch) for batch in range(BATCHES)]
    runs = {key: list(map(contender(name), batches)) for key, contender in contenders.items()}

    for batch, arrays in enumerate(batches):
        results = {key: stream[batch]() for key, stream in runs.items()}
        results.pop("floor", None)
        for worker in paddle:  # its gradients are faulty, so only its output is compared
            with tempfile.TemporaryDirectory() as directory:
                worker.ask(f"{name} {batch} {directory}/output.npy")
                results["Paddle"] = [np.load(f"{directory}/output.npy")]
        for peer, found in results.items():
            check_equal(peer, found, results["tfops"], arrays)

    times: dict[Any, list[float]] = {key: [] for key in [*runs, *paddle]}
    for _ in range(rounds):
        for key, taken in times.items():
            time.sleep(0.2)  # let the last contender's threads stop spinning
            if key in runs:
                taken += map(seconds, runs[key])
            else:
                taken += [key.ask(f"{name} {batch}") for batch in range(BATCHES)]
    medians = {key: 1e3 * float(np.median(taken)) for key, taken in times.items()}
    if paddle:
        medians["Paddle"] = min(map(medians.pop, paddle))
    return medians


def ratios(ms: dict[str, float]) -> list[Any]:
    return [ms["tfops"] / ms[peer] if peer in ms else "not run" for peer in PEERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"some of {NAMES}")
    parser.add_argument("--paddle", metavar="PYTHON", help="an interpreter with Paddle 1.8.5")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {NAMES}")

    header("Workload", "tfops, ms", *PEERS)
    results = {}
    for name in arguments.names:
        # Neither one thread nor all is always the faster, so the faster counts.
        runs_paddle = arguments.paddle and name not in NOT_IN_PADDLE and not name.endswith("_last")
        paddle = [Paddle(arguments.paddle, n) for n in {1, os.cpu_count()} if runs_paddle]
        results[name] = measure(name, paddle, arguments.rounds)
        for worker in paddle:
            worker.close()
        row(name, results[name]["tfops"], *ratios(results[name]))


if __name__ == "__main__":
    main()
