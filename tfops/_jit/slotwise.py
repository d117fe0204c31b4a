"""Which of TensorFlow's ops treat each entry of their first axis alone, and keep that axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr
    BitwiseXor Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div
    DivNoNan Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Imag Invert IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow Real
    RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Square SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike
""".split()  # noqa: SIM905
# These work on the later axes of their first input.
_ON_LATER_AXES = """
    AvgPool Conv2D Conv3D DepthwiseConv2dNative FFT IFFT IRFFT LogSoftmax MaxPool RFFT Softmax
    TopKV2
""".split()  # noqa: SIM905
# The input that holds the axis or axes to work along.
_AXIS_INPUT = {
    **dict.fromkeys(["All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"], 1),
    **dict.fromkeys(["Cumprod", "Cumsum", "EuclideanNorm", "ExpandDims", "ReverseV2"], 1),
    **{"ConcatV2": -1, "Roll": 2, "Split": 0, "SplitV": 2},
}
# These reduce or rearrange an axis, and don't depend on where an entry lies along it.
_FOR_ANY_LENGTH = """
    All Any Assert BatchMatMulV2 BroadcastTo Einsum ExpandDims LogSoftmax MatMul Max Mean Min Prod
    Rank Reshape ScatterNd Select Shape Size Softmax Squeeze Sum Transpose UnsortedSegmentSum
""".split()  # noqa: SIM905
# Ops that fill a shape, and the input that holds it.
FROM_SHAPE = {
    **dict.fromkeys(["Fill", "RandomStandardNormal", "RandomUniform", "TruncatedNormal"], 0),
    **dict.fromkeys(["StatelessRandomNormalV2", "StatelessRandomUniformV2"], 0),
    "BroadcastTo": 1,
}


def treats_slots_alone(op: tf.Operation, steps: list[bool], y: tf.Tensor) -> bool:
    """For the output `y`. `steps` says which inputs have an entry for each slot."""
    if op.type == "AddN":  # which sums gradients too, of unknown shapes
        return True
    flat = [x for x, is_steps in zip(op.inputs, steps, strict=True) if is_steps]
    if not y.shape.rank or not all(x.shape.rank for x in flat):
        return False
    rank, only_first = flat[0].shape.rank, steps[0] and not any(steps[1:])
    if op.type in _ELEMENTWISE or op.type == "BroadcastTo":
        return _broadcasts(op, steps, y.shape.rank)
    if op.type in _ON_LATER_AXES:
        return only_first and rank > 1
    if op.type in _AXIS_INPUT:
        joins_others = op.type == "ConcatV2" and not all(steps[:-1])
        axes = tf.get_static_value(op.inputs[_AXIS_INPUT[op.type]])
        return not joins_others and _spares_first(axes, max(rank, y.shape.rank))
    rule = _RULES.get(op.type)
    return rule is not None and bool(rule(op, steps, flat[0], y))


def suits_cut_steps(op: tf.Operation, steps: list[bool], y: tf.Tensor) -> bool:
    """Whether XLA gets `op` right for an axis whose length it sets as it runs."""
    if op.type in _ELEMENTWISE or op.type in _FOR_ANY_LENGTH:
        return True
    given = [x for x, is_steps in zip(op.inputs, steps, strict=True) if is_steps]
    on_first = all(x.shape.rank and x.shape[1:].is_fully_defined() for x in given)
    return on_first and treats_slots_alone(op, steps, y)


def is_silu(op: tf.Operation) -> bool:
    """For the `IdentityN` of a custom gradient: whether it is that of `tf.nn.silu`."""
    result = op.inputs[0].op
    result = result.inputs[0].op if result.type == "Identity" else result
    return result.type == "Mul" and result.inputs[1].op.type == "Sigmoid"


def _broadcasts(op: tf.Operation, steps: list[bool], rank: int) -> bool:
    """The slots stay on the first axis, and every other input is the same for all of them."""
    return all(
        x.shape.rank == rank
        if is_steps
        else x.shape.rank is not None and (x.shape.rank < rank or x.shape[0] == 1)
        for x, is_steps in zip(
            op.inputs[: 1 if op.type == "BroadcastTo" else None], steps, strict=False
        )
    )


def _spares_first(axes: Any, rank: int) -> bool:
    return axes is not None and bool(np.all(np.asarray(axes) % rank))


def _first_is(op: tf.Operation, value: int, place: int = 1) -> bool:
    """Whether an input that has an entry for each axis has `value` for the first."""
    entries = tf.get_static_value(op.inputs[place])
    return entries is not None and bool(np.all(entries[0] == value))


def _reshape(op: tf.Operation, steps: list[bool], x: tf.Tensor, y: tf.Tensor) -> bool:
    size = x.shape[1:].num_elements()
    return steps[0] and size is not None and size == y.shape[1:].num_elements()


def _slice(op: tf.Operation, steps: list[bool], x: tf.Tensor, y: tf.Tensor) -> bool:
    """The first axis is taken whole, by `:` or as part of `...`."""
    masks = {name: op.get_attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis")}
    strides, entries = tf.get_static_value(op.inputs[3]), op.inputs[1].shape[0]
    if any(steps[1:]) or strides is None:
        return False
    if masks["ellipsis"] & 1:
        return entries - 1 - masks["new_axis"].bit_count() < x.shape.rank
    moved = (masks["new_axis"] | op.get_attr("shrink_axis_mask")) & 1
    return bool(masks["begin"] & masks["end"] & 1) and strides[0] == 1 and not moved


def _gather(op: tf.Operation, steps: list[bool], x: tf.Tensor, y: tf.Tensor) -> bool:
    axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else 0
    if op.get_attr("batch_dims"):
        return op.get_attr("batch_dims") > 0 and steps[0] and steps[1]
    if steps[0]:
        return not steps[1] and _spares_first(axis, x.shape.rank)
    return axis == 0  # a lookup in a table


def _product(op: tf.Operation, steps: list[bool], x: tf.Tensor, y: tf.Tensor) -> bool:
    if x.shape.rank > 2:  # the slots are an axis of the batch
        return _broadcasts(op, steps, y.shape.rank)
    transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
    return steps == [True, False] and y.shape.rank == 2 and not transposed


def _einsum(op: tf.Operation, steps: list[bool], x: tf.Tensor, y: tf.Tensor) -> bool:
    """The slots' letter, or `...`, starts the result and the flat inputs, and is nowhere else."""
    *operands, result = (
        op.get_attr("equation").decode().replace("->", ",").replace("...", ".").split(",")
    )
    slots = result[0]
    if slots == "." and len(result) - 1 == y.shape.rank:  # it stands for no axis
        return False
    return all(
        letters.count(slots) == is_steps and (letters[:1] == slots) == is_steps
        for letters, is_steps in zip(operands, steps, strict=True)
    ) and (
        slots != "."
        or all(z.shape.rank >= len(a) for z, a in zip(op.inputs, operands, strict=True))
    )


_RULES: dict[str, Callable[[tf.Operation, list[bool], tf.Tensor, tf.Tensor], Any]] = {
    "BatchMatMulV2": _product,
    "Einsum": _einsum,
    "GatherV2": _gather,
    "MatMul": _product,
    "OneHot": lambda op, steps, x, y: not any(steps[1:]) and op.get_attr("axis") != 0,
    "Pack": lambda op, steps, x, y: all(steps) and _spares_first(op.get_attr("axis"), y.shape.rank),
    "Pad": lambda op, *_: _first_is(op, 0),
    "PadV2": lambda op, *_: _first_is(op, 0),
    "Reshape": _reshape,
    "ResourceGather": _gather,
    "Select": lambda op, steps, x, y: all(steps),
    "Slice": lambda op, steps, *_: not any(steps[1:]) and _first_is(op, 0) and _first_is(op, -1, 2),
    "SoftmaxCrossEntropyWithLogits": lambda op, steps, x, y: all(steps),
    "SparseSoftmaxCrossEntropyWithLogits": lambda op, steps, x, y: all(steps),
    "Squeeze": lambda op, _, x, y: _spares_first(op.get_attr("squeeze_dims") or None, x.shape.rank),
    "StridedSlice": _slice,
    "Tile": lambda op, *_: _first_is(op, 1),
    "Transpose": lambda op, *_: _first_is(op, 0),
    "Unpack": lambda op, _, x, y: _spares_first(op.get_attr("axis"), x.shape.rank),
}
