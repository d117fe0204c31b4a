"""`serve.py DIRECTORY SIGNATURE MODEL...`: answer `in<i>.npz` with `out<i>.npz`, without tfops."""

import sys

sys.modules["tfops"] = sys.modules["keras"] = None  # importing either now fails

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

directory, name, *paths = sys.argv[1:]
for i, path in enumerate(paths):
    loaded = tf.saved_model.load(path)
    inputs = {name: tf.constant(x) for name, x in np.load(f"{directory}/in{i}.npz").items()}
    np.savez(f"{directory}/out{i}.npz", **loaded.signatures[name](**inputs))
