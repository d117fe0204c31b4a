"""How often `tolerance` misses a largest singular value that hides behind a crowd of others.

Half of a weight's singular values are 1, one is a little more, and the rest are spread from 0 to 1.
Each trial has new singular vectors.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
from timing import header, row

import tfops

TIMES = (3, 1.5, 1.1)  # how many tolerances the largest lies above the crowd


def misses(size: int, tolerance: float, top: float, trials: int) -> int:
    """The weights are diagonal, since shuffling that is as good as new vectors, and far cheaper."""
    rng, count = np.random.default_rng(0), 0
    for _ in range(trials):
        values = np.concatenate([[top], np.ones(size // 2), rng.random(size // 2 - 1)])
        weight = np.diag(rng.permutation(values).astype("float32"))
        u = rng.standard_normal(size, "float32") / np.float32(size**0.5)
        sigma = tfops.raw.spectral_norm(weight, u, u, tolerance=tolerance).sigma
        count += bool(top / sigma > 1 + tolerance)
    return count


if __name__ == "__main__":
    header("Weight", "`tolerance`", "Trials", *(f"Misses at {x} tolerances above" for x in TIMES))
    for size, tolerance, trials in [(256, 0.01, 1000), (2048, 0.01, 200), (256, 0.001, 1000)]:
        counts = [misses(size, tolerance, 1 + x * tolerance, trials) for x in TIMES]
        row(f"{size} x {size}", str(tolerance), trials, *counts)
