"""The shapes of the sweep: a few known hard ones, and the rest from a seeded generator."""

from typing import NamedTuple

import numpy as np
import workloads

FAMILIES = ["Convolution", "Depthwise", "Size over 14, or dilated", "Grouped"]


class Conv(NamedTuple):
    field: str
    features: int
    filters: int
    size: int
    length: int  # of the average row
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __str__(self) -> str:
        options = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        others = "".join(f", {name} {n}" for name, n in options.items() if n > 1)
        others = others.replace(f"groups {self.features}", "depthwise")
        return f"{self.features} to {self.filters}, size {self.size}{others}, rows of {self.length}"

    @property
    def family(self) -> str:
        """Keras is very slow on the last two on some CPUs, which would flatter a mean."""
        if 1 < self.groups < self.features:
            return FAMILIES[3]
        return FAMILIES[2 if self.size > 14 or self.dilation > 1 else int(self.groups > 1)]

    @property
    def rows(self) -> int:
        """As many as give each shape about the same work, which is some tens of milliseconds."""
        products = self.size * self.features // self.groups * self.filters
        products *= 16 if self.groups == self.features else 1
        work = (products + 150 * self.filters) / self.stride + 150 * self.features
        return max(round(np.clip(5e8 / work, 2000, 200_000) / self.length), 2)


NAMED = [
    Conv("text", 128, 128, 5, 200),
    Conv("text", 300, 100, 3, 20),
    Conv("bytes", 8, 64, 64, 4000, stride=16),
    Conv("DNA", 4, 96, 19, 1000),
    Conv("speech", 144, 144, 25, 400, groups=144),
]
# The ranges of the features, the filters, the size and the rows' length, then the highest stride.
FIELDS = {
    "text": ((32, 512), (32, 512), (1, 9), (10, 400), 2),
    "speech": ((40, 512), (32, 512), (3, 33), (100, 3000), 4),
    "DNA": ((4, 4), (16, 320), (7, 32), (100, 10_000), 4),
    "bytes": ((4, 32), (16, 128), (4, 64), (500, 10_000), 16),
    "any": ((4, 512), (4, 512), (1, 64), (10, 10_000), 16),
}


def convolutions(seed: int, count: int = 40) -> list[Conv]:
    rng = np.random.default_rng(seed)

    def between(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    def draw(field: str) -> Conv:
        *ranges, most = FIELDS[field]
        features, filters, size, length = (between(*bounds) for bounds in ranges)
        shape = Conv(field, 4 * round(features / 4), 4 * round(filters / 4), size, length)
        # Keras refuses a stride together with a dilation.
        if (chance := rng.random()) < (0.7 if field == "bytes" else 0.25):
            shape = shape._replace(stride=between(2, most))
        elif chance > 0.7 and size > 1:
            shape = shape._replace(dilation=between(2, 8))
        if field in ("DNA", "bytes"):
            return shape
        if (chance := rng.random()) < (0.5 if field == "speech" else 0.2):
            return shape._replace(filters=shape.features, groups=shape.features)
        return shape._replace(groups=int(rng.choice([2, 4]))) if chance > 0.85 else shape

    return NAMED + [draw(list(FIELDS)[i % len(FIELDS)]) for i in range(count)]


def lengths(rows: int, mean: int, batch: int) -> np.ndarray:
    """Log-normal lengths, whose total is `rows * mean + batch`, and so new in each batch."""
    rng = np.random.default_rng(batch)
    shares = rng.lognormal(0, 0.6, rows)
    total = rows * mean + batch
    return 1 + rng.multinomial(total - rows, shares / shares.sum())


# For the pools: the features, and the length of the average row.
POOLED = [(128, 200), (256, 10), (32, 30), (512, 60), (64, 2000), (4, 10_000)]
# For the tree layers: the features and the outputs.
WIDTHS = [(8, 8), (32, 256), (128, 128), (512, 16)]
NODES = 12_000


def forest(kind: str, batch: int) -> list[np.ndarray]:
    """The parents of each tree, with about `NODES` nodes in all."""
    if kind == "syntax":
        return workloads.tree_parents("ast_depth2", batch)
    mean = {"tiny": 5, "binary": 200, "chain": 1000, "star": 1000}[kind]
    nodes = [np.arange(n, dtype="int32") for n in lengths(NODES // mean, mean, batch)]
    if kind == "star":
        return [np.minimum(i - 1, 0) for i in nodes]
    return [i - 1 if kind == "chain" else (i - 1) // 2 for i in nodes]


FORESTS = ["syntax", "tiny", "binary", "chain", "star"]
