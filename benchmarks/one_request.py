"""`one_request.py RUNTIME MODEL REQUEST.npz...`: print the megabytes that each request adds.

That is the process's peak resident memory, over what it held after the first request, which is
small. It needs Linux. Only the runtime is imported, as on a server.
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def load(runtime: str, path: str) -> Callable[[dict[str, np.ndarray]], Any]:
    if runtime == "SavedModel":
        import tensorflow as tf

        saved = tf.saved_model.load(path)
        return lambda request: saved.signatures["serving_default"](**request)
    if runtime == "LiteRT":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(path).get_signature_runner()
        return lambda request: runner(**request)
    if runtime == "ONNX Runtime":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return lambda request: session.run(None, request)
    import openvino

    return openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3
    )


def peak_of(run: Callable[..., Any], *arguments: Any) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    run(*arguments)
    return megabytes("VmHWM")


if __name__ == "__main__":
    run, (small, *requests) = load(*sys.argv[1:3]), [dict(np.load(x)) for x in sys.argv[3:]]
    if sys.argv[1] == "SavedModel":  # a server has the request as tensors already
        tf = sys.modules["tensorflow"]
        requests = tf.nest.map_structure(tf.constant, requests)
    run(small)
    before = megabytes("VmRSS")
    for request in requests:
        print(peak_of(run, request) - before, flush=True)
