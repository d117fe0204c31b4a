"""`serve_as_a_server.py DIRECTORY SIGNATURE MODEL...`: `serve.py`, as TensorFlow Serving does it.

That is, in a session, after the call with which it turns XLA off. Linux only.
"""

import ctypes
import sys

sys.modules["tfops"] = sys.modules["keras"] = None  # importing either now fails

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

library = ctypes.CDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_cc.so.2")
library._ZN10tensorflow21DisableXlaCompilationEv()

directory, name, *paths = sys.argv[1:]
for i, path in enumerate(paths):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def[name]
        given = np.load(f"{directory}/in{i}.npz")
        inputs = {signature.inputs[key].name: x for key, x in given.items()}
        outputs = session.run({key: x.name for key, x in signature.outputs.items()}, inputs)
    np.savez(f"{directory}/out{i}.npz", **outputs)
