"""Finding whether a dense tensor's steps come from rows that were ragged or had a mask.

If they do, some of them are padding. There are two graphs to read: the one that a Functional or
Sequential model records, and the one that TensorFlow traces, which also shows subclassed models.
Both follow the same rules. A result has the steps of any of its inputs, but pooling uses them up,
and a product keeps only those that all its factors have.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfops._keras.private import Call, mask_of, replay
from tfops._keras.shapes import is_ragged, is_tensor, last_open_axis
from tfops._keras.wrapper import unwrapped

ATTENTION = (
    keras.layers.Attention,
    keras.layers.MultiHeadAttention,
    keras.layers.GroupQueryAttention,
)
MASK_KEYWORDS = ("mask", "query_mask", "value_mask", "key_mask")
_PRODUCTS = {"Dot", "Matmul", "Einsum", "Tensordot"}
_TRACED_PRODUCTS = ("BatchMatMul", "Einsum", "PartitionedCall", "StatefulPartitionedCall")
_TRACED_POOLS = {"Max", "Mean", "Min", "Sum", "StridedSlice"}
_BROADCASTING = {"AddV2", "Mul", "RealDiv", "Sub"}


class Source(NamedTuple):
    name: str  # as in "`embedding`"
    ragged: bool = False  # whether it gave ragged rows, and not a mask
    spoilt: bool = False  # whether a Concatenate has since marked every step as real
    steps: int | None = None  # in a trace, the number of steps if it is fixed


def makes_mask(layer: Any) -> bool:
    layer = unwrapped(layer)
    marked = getattr(layer, "mask_zero", False) or getattr(layer, "_makes_mask", False)
    return marked or isinstance(layer, keras.layers.Masking)


def step_arguments(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors of a call that may have steps. An index into this list is a position."""
    named = [kwargs.get(name) for name in ("inputs", "sequences", "query", "value", "key")]
    return list(filter(is_tensor, keras.tree.flatten([args, named])))


def sources_in_model(model: keras.Model) -> dict[tuple[int, int], Source | None]:
    """For the id of each tfops layer and each position: a source that all its calls have.

    Under the id of `model` are those of its outputs.
    """
    found: dict[tuple[int, int], Source | None] = {}

    def step(call: Call, source_of: Callable[[Any], Source | None]) -> list[Source | None]:
        layer, given = unwrapped_to_ours(call.operation), step_arguments(call.args, call.kwargs)
        if not hasattr(layer, "_steps_position"):
            return [_through_operation(call, y, source_of) for y in call.outputs]
        masks = keras.tree.flatten(call.kwargs.get("mask")) + [None] * len(given)
        sources = [
            source_of(x) if mask is None or mask is mask_of(x) else None
            for x, mask in zip(given, masks, strict=False)
        ]
        for position, source in enumerate(sources):
            found[id(layer), position] = found.get((id(layer), position), source) and source
        return [_through_ours(layer, given, list(map(source_of, given)), y) for y in call.outputs]

    ragged = [Source(f"the input `{x.name}`", True) if x.ragged else None for x in model.inputs]
    outputs = replay(model, ragged, step)
    return found | {(id(model), position): source for position, source in enumerate(outputs)}


def unwrapped_to_ours(layer: Any) -> Any:
    """`layer` without any SpectralNorm, which hands its arguments on as they are."""
    while not hasattr(layer, "_steps_position") and unwrapped(layer) is not layer:
        layer = layer.layer
    return layer


def _through_ours(layer: Any, given: list[Any], sources: list[Any], y: Any) -> Source | None:
    x, name = given[layer._steps_position], f"`{layer.name}`"
    if is_ragged(y):
        return Source(name, ragged=True)
    if getattr(layer, "_makes_mask", False):
        return Source(name)
    if getattr(layer, "_uses_up_mask", False) and last_open_axis(x.shape) < 2:
        return None
    if hasattr(layer, "_node_mask") and len(given[-1].shape) == 3:  # an edge set gives a mask
        return Source(name)
    source = sources[layer._steps_position]
    return source._replace(spoilt=False) if source and _has_steps(y, x, True) else None


def _through_operation(call: Call, y: Any, source_of: Callable[[Any], Any]) -> Source | None:
    operation = unwrapped(call.operation)
    if is_ragged(y):
        return next(filter(None, map(source_of, call.inputs)), Source(f"`{operation.name}`", True))
    if makes_mask(operation):
        return Source(f"`{operation.name}`") if len(y.shape) == 3 else None
    from_keras = type(operation).__module__.startswith("keras.")
    inputs = [x for x in call.inputs if len(x.shape) > 1 and x.dtype != "bool"]
    if isinstance(operation, ATTENTION):
        inputs = step_arguments(call.args, call.kwargs)[:1]  # the query
    sources = [source_of(x) for x in inputs]
    unknown = not from_keras or isinstance(operation, keras.layers.Lambda | keras.Model)
    factors = [source_of(x) for x in inputs if len(x.shape) > 2]
    unknown |= type(operation).__name__ in _PRODUCTS
    if unknown and not all(factors):
        return None
    reshapes = isinstance(operation, keras.layers.Reshape) and len(y.shape) > 2
    kept = [
        source
        for x, source in zip(inputs, sources, strict=True)
        if source and (_has_steps(y, x, unknown) or (reshapes and source.ragged))
    ]
    joins = isinstance(operation, keras.layers.Concatenate) and operation.axis % len(y.shape) > 1
    if kept and joins:
        masked = {mask_of(x) is not None for x in inputs}
        if len(kept) < len(inputs) or len(masked) > 1:
            return kept[0]._replace(spoilt=True)
    return max(kept, key=lambda source: source.spoilt, default=None)


def _has_steps(y: Any, x: Any, same_number: bool) -> bool:
    """Whether the output `y` may still have the steps of `x`, as far as their shapes tell."""
    if len(y.shape) < 2 or y.shape[1] is None:
        return len(y.shape) > 1
    if len(y.shape) < 3 or x.shape[1] is None or y.shape[1] == 1:
        return False
    return y.shape[1] == x.shape[1] or not same_number


def mark(y: Any, source: Source | None) -> None:
    """Record the source of a tfops layer's output, so that no search has to go through it."""
    values = getattr(y, "flat_values", y)
    if tf.is_symbolic_tensor(values):
        values._tfops_source = source


def source_in_trace(x: tf.Tensor) -> Source | None:
    """The source of `x`, if it belongs to a graph that TensorFlow is tracing."""
    if not tf.is_symbolic_tensor(x):
        return None
    known: dict[Any, Source | None] = {}
    pending = [x]
    while pending:  # not by recursion, which a deep model would exhaust
        y = pending[-1]
        source, inputs = _traced_step(y)
        if missing := [z for z in inputs if z.ref() not in known]:
            known[y.ref()] = None  # a loop may lead back to it
            pending += missing
            continue
        sources = [known[z.ref()] for z in inputs]
        if y.op.type.startswith(_TRACED_PRODUCTS):
            # The steps are gone unless they lie between the rows and the features.
            middle = y.shape[1:-1].as_list() if y.shape.rank else None
            kept = all(x and (middle is None or x.steps in middle) for x in sources)
            sources = sources if kept else []
        source = next(filter(None, sources), source)
        known[pending.pop().ref()] = source
    return known[x.ref()]


def _traced_step(y: tf.Tensor) -> tuple[Source | None, list[tf.Tensor]]:
    """The source that `y` shows itself, or else the tensors that its steps may come from."""
    op, name = y.op, f"`{'/'.join(y.op.name.split('/')[-2:])}`"
    if op.type == "RaggedTensorToTensor":
        return Source(name, ragged=True), []
    if op.type == "Reshape" and (source := getattr(op.inputs[0], "_tfops_source", None)):
        return source, []
    if (mask := mask_of(y)) is not None and mask.shape.rank == 2:
        return Source(name, steps=mask.shape[1]), []
    if hasattr(y, "_tfops_source"):
        return (y._tfops_source if y.shape.rank != 2 else None), []
    return None, [x for x in op.inputs if _may_give_steps(x, y)]


def _may_give_steps(x: tf.Tensor, y: tf.Tensor) -> bool:
    """Whether `y` may have the steps of `x`, which is an input of its op."""
    kind, ranks = y.op.type, (x.shape.rank, y.shape.rank)
    if x.dtype == tf.variant or (x.dtype.is_floating and None in ranks):
        return y.shape.rank != 2  # a loop's list of steps, which its final state doesn't have
    if not x.dtype.is_floating or min(ranks) < 2:
        return x.dtype.is_floating and ranks[0] > 2 and y.dtype == tf.variant
    if kind.startswith("Gather"):  # only a gather of features keeps the steps
        axis = tf.get_static_value(y.op.inputs[-1]) if kind == "GatherV2" else None
        return axis is not None and axis % ranks[0] > 1
    if kind.startswith(_TRACED_PRODUCTS):
        return min(ranks) > 2 and x.shape[0] == y.shape[0]  # which leaves out the weights
    if ranks[0] > 2 and ranks[1] == 2:
        # All steps as one batch, as in Dense, or one number for each step. Otherwise it is a pool.
        if kind == "Reshape":
            return x.shape[-1] == y.shape[-1]
        return x.shape[:2].as_list() == y.shape.as_list() and x.shape[1] != x.shape[2]
    pooled = kind in _TRACED_POOLS and y.shape[1] == 1
    repeated = ranks[0] == ranks[1] and x.shape[1] == 1 and kind in _BROADCASTING
    return x.shape[1] == y.shape[1] or not (pooled or repeated)


def spoilt_in_trace(mask: Any) -> Source | None:
    """Whether `mask` comes from a Concatenate of features, one of which had no mask.

    Keras gives that input a mask of ones, and takes a step for real if any input says so.
    """
    found = {mask.ref(): mask} if tf.is_symbolic_tensor(mask) else {}
    pending = list(found.values())
    for y in pending:
        if y.op.type == "Any" and (joined := y.op.inputs[0].op).type == "ConcatV2":
            *parts, axis = joined.inputs
            ones = [x.op.type in ("Const", "Fill", "OnesLike") for x in parts]
            if any(ones) and tf.get_static_value(axis) % parts[0].shape.rank > 1:
                return Source(f"an input of `{y.op.name.split('/')[-2:][0]}`", spoilt=True)
        fresh = {x.ref(): x for x in y.op.inputs if x.dtype == tf.bool and x.ref() not in found}
        found |= fresh
        pending += fresh.values()
    return None
