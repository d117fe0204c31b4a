"""On a machine with a GPU: check every op's values there, then run the speed sweep.

Any arguments go to `sweep.py`.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # the sweep starts other processes

import subprocess
import sys
from pathlib import Path

from timing import ON_GPU

ROOT = Path(__file__).parents[1]
VALUES = "tests/conformance/test_devices.py::test_values_on_a_gpu"


def main() -> None:
    if not ON_GPU:
        sys.exit(
            "TensorFlow finds no GPU, so nothing was checked or timed. For an NVIDIA GPU on Linux, "
            'it needs `pip install "tensorflow[and-cuda]"`. On a CPU, run benchmarks/sweep.py.'
        )
    print("Checking each op's values and gradients on the GPU, against NumPy.", flush=True)
    if subprocess.run([sys.executable, "-m", "pytest", "-q", VALUES], cwd=ROOT).returncode:
        sys.exit("The check of the values failed, so nothing was timed.")
    sweep = [sys.executable, ROOT / "benchmarks/sweep.py", *sys.argv[1:]]
    sys.exit(subprocess.run(sweep).returncode)


if __name__ == "__main__":
    main()
