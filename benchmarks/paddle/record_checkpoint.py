"""Save a small model in both formats of PaddlePaddle 1.8.5: `record_checkpoint.py FOLDER`.

`outputs.npy` holds what the model gives for the 21 numbers 0, 0.1, 0.2... in rows of 2 and 5 steps.
"""

import os
import sys

import numpy as np
from paddle import fluid

os.chdir(sys.argv[1])
steps = fluid.data("x", [None, 3], "float32", lod_level=1)
bias = fluid.ParamAttr("conv.b", initializer=fluid.initializer.Normal())
outputs = fluid.layers.sequence_conv(steps, 5, 4, param_attr="conv.w", bias_attr=bias)

executor = fluid.Executor(fluid.CPUPlace())
executor.run(fluid.default_startup_program())
fluid.save(fluid.default_main_program(), "model")
for unused in ["model.pdmodel", "model.pdopt"]:
    os.remove(unused)
fluid.io.save_params(executor, "params")

values = np.arange(21, dtype="float32").reshape(7, 3) / 10
feed = {"x": fluid.create_lod_tensor(values, [[2, 5]], fluid.CPUPlace())}
np.save(
    "outputs.npy", np.array(executor.run(feed=feed, fetch_list=[outputs], return_numpy=False)[0])
)
