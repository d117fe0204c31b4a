"""TreeConv's first eager call and first training step, each depth in a process of its own."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import subprocess
import sys

import tensorflow as tf
from racing import step_of
from timing import header, row, seconds

from tfops import layers


def measure(depth: int) -> None:
    parents = tf.ragged.range([100, 30]) - 1
    inputs = [parents.with_values(tf.ones([130, 32])), parents]
    layer = layers.TreeConv(32, max_depth=depth)
    row(depth, seconds(layer, inputs), seconds(step_of(layer, True, inputs), inputs))


if __name__ == "__main__" and len(sys.argv) == 1:
    header("`max_depth`", "First call, s", "First training step, s")
    for depth in ("2", "4", "64"):
        subprocess.run([sys.executable, __file__, depth], check=True)
elif __name__ == "__main__":
    measure(int(sys.argv[1]))
