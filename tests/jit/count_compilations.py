"""`count_compilations.py DIRECTORY [NAME...]`: how often XLA compiles cases of `test_layers.py`.

Each gets its batch, and then the same rows in other orders. XLA dumps what it compiles in the
directory. It reads its flags once, so this needs a fresh process.
"""

import json
import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = f"--xla_dump_to={sys.argv[1]} --xla_dump_hlo_as_text"

import keras
import numpy as np
import tensorflow as tf

import tfops
from tests.jit.test_layers import FURTHER, SAMPLES, step_of


def compilations():
    return len(list(Path(sys.argv[1]).glob("*tfops_jit*before_optimizations.txt")))


counts = {}
for sample in SAMPLES + FURTHER:
    if sample.name in sys.argv[2:] or not sys.argv[2:]:
        step, before = tfops.jit(step_of(sample.model())), compilations()
        for shift in range(3):
            order = np.roll(np.arange(sample.x.shape[0]), shift)
            step(keras.tree.map_structure(lambda x, i=order: tf.gather(x, i), sample.inputs()))
        counts[sample.name] = compilations() - before
print(json.dumps(counts))
