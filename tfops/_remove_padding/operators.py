"""The ragged form of each of Keras's operators, such as `x + y` and `keras.ops.mean`."""

from typing import Any

import keras

from tfops._remove_padding.port import Port, Use, refuse
from tfops._remove_padding.stepwise import as_rows_of_one_step, on_features, pooled
from tfops.layers import OnPadded, SequenceSoftmax
from tfops.layers._sequence_pad import SequenceCrop

_ELEMENTWISE = """
    Abs Absolute Add Arccos Arccosh Arcsin Arcsinh Arctan Arctan2 Arctanh Cast Ceil Celu Clip Copy
    Cos Cosh Divide DivideNoNan Elu Equal Erf Erfinv Exp Exp2 Expm1 Floor FloorDivide FullLike Gelu
    Greater GreaterEqual HardShrink HardSigmoid HardSilu HardTanh Isfinite Isinf Isnan LeakyRelu
    Less LessEqual Log Log10 Log1p Log2 LogSigmoid Logaddexp LogicalAnd LogicalNot LogicalOr
    LogicalXor Maximum Minimum Mish Mod Multiply NanToNum Negative NotEqual OnesLike Power ReLU
    Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Silu Sin Sinh SoftShrink Softplus Softsign
    SparsePlus Sqrt Square Squareplus StopGradient Subtract Tan Tanh TanhShrink Threshold TrueDivide
    Trunc Where ZerosLike
""".split()  # noqa: SIM905
_ALONG_AN_AXIS = """
    All Amax Amin Any Argmax Argmin Concatenate Cumprod Cumsum ExpandDims Flip Glu LogSoftmax
    Logsumexp Max Mean Min Norm Normalize OneHot Prod Repeat Roll Softmax Sort Split Squeeze Stack
    Std Sum Unstack Var
""".split()  # noqa: SIM905
_POOLS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Amax": "max"}
ALL = slice(None)
UNKNOWN = (
    "It may mix the steps. If it treats each alone, put it in a layer of your own, and list that "
    "in `per_step`. Otherwise put that layer inside `tfops.layers.OnPadded`."
)
ACROSS_STEPS = (
    "It works across the steps or the rows. Put it in a layer of your own inside "
    "`tfops.layers.OnPadded`, or use a pool."
)


def convert(use: Use, port: Port) -> Any:
    operation, rank = use.operation, len(use.x.shape)
    kind = type(operation).__name__
    if kind == "GetItem":
        return _indexed(use, port)
    by_matrix = kind == "Matmul" and rank > 2 and use.tensors == list(use.args[:1])
    if kind in _ELEMENTWISE or by_matrix:
        return as_rows_of_one_step(use, port)
    if kind not in _ALONG_AN_AXIS:
        refuse(operation, UNKNOWN)
    if on_features(operation.axis, max(rank, len(use.old_outputs[0].shape))):
        return as_rows_of_one_step(use, port)
    if [x and x % rank for x in keras.tree.flatten(operation.axis)] != [1]:
        refuse(operation, ACROSS_STEPS)
    if kind == "Cumsum":  # which reads no later step
        start = keras.Input(use.x.shape[1:], dtype=use.x.dtype)
        model = keras.Model(start, port.copy(operation)(start), name=kind)
        return OnPadded(model, follows_mask=True, **port.like(operation))(use.x)
    port.reads_along(operation)
    if kind in _POOLS:
        return pooled(use, port, _POOLS[kind], operation.keepdims)
    if kind == "Softmax":
        return SequenceSoftmax(**port.like(operation))(use.x)
    return refuse(operation, ACROSS_STEPS)


def _indexed(use: Use, port: Port) -> Any:
    """`x[:, 0]`, `x[:, -1]`, a run of steps, or any choice of features."""
    operation, x, key = use.operation, use.x, use.args[1]
    key = list(key) if isinstance(key, tuple) else [key]
    if not all(isinstance(y, int | slice | type(...) | None) for y in key):
        refuse(operation, "To pick steps by a tensor, use `tfops.layers.SequenceGather`.")
    place = key.index(...) if ... in key else len(key)
    key[place : place + 1] = [ALL] * (len(x.shape) - sum(y not in (None, ...) for y in key))
    rows, steps, *features = key
    if rows == steps == ALL:
        return as_rows_of_one_step(use, port)
    if rows != ALL or not (steps in (0, -1) or isinstance(steps, slice)):
        refuse(operation, "Index axis 1 by 0, by -1 or by a slice, and leave axis 0 whole.")
    if any(y != ALL for y in features):
        refuse(operation, "Pick the steps and the features in two operations.")
    if not isinstance(steps, slice):
        if steps:
            port.reads_along(operation)
        return pooled(use, port, "last" if steps else "first", keepdims=False)
    start, stop = steps.start or 0, steps.stop or 0
    if min(start, stop) < 0:
        port.reads_along(operation)
    if steps.step in (None, 1) and start >= 0 and (stop < 0 or steps.stop is None):
        return SequenceCrop((start, -stop), **port.like(operation))(x)
    return port.copy(operation)(x, (ALL, steps))  # TensorFlow slices each ragged row by itself
