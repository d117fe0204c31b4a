"""Run the code of a page of the manual: `python run_page.py CODE [FILTER ...]`.

As in the other tests, there are two logical CPUs and a fixed seed. Each filter is one of pytest's
`filterwarnings`.
"""

import builtins
import sys
import warnings

import keras
import tensorflow as tf


def filter_warnings(action, message="", category="", module=""):
    warnings.filterwarnings(action, message, getattr(builtins, category or "Warning"), module)


if __name__ == "__main__":
    code, *filters = sys.argv[1:]
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    tf.config.experimental.enable_tensor_float_32_execution(False)
    keras.utils.set_random_seed(0)
    for text in filters:
        filter_warnings(*text.split(":"))
    exec(compile(code, "page", "exec"), {"__name__": "__main__"})
