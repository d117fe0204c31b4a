"""Following the filler through a traced graph, to refuse any code that would count it.

tfops's own ops leave filler out. Any other op that gets flat values must be known to treat each
slot alone, as `tf.tanh` or a product with a kernel does. Otherwise its result is *spoilt*, and the
function is refused if that result is returned, stored or differentiated.

A weight's gradient does add up the slots. That is right where the filler's gradient is zero, as it
is when it comes out of a tfops op, so that is followed too.
"""

import enum
import re
from typing import Any, TypeAlias

import tensorflow as tf

from tfops._core import room
from tfops._core.op import BACKWARD
from tfops._core.private import gradient_scope, is_guarded_assert, makes_indexed_slices
from tfops._jit.slotwise import FROM_SHAPE, is_silu, suits_cut_steps, treats_slots_alone

_MARKS = "|".join([room.OPEN, room.CLOSE, room.FIT, room.INNER, room.CUT])
_SCOPES = re.compile(rf"(.*(?:^|/)({_MARKS})(?:_\d+)?)/")
_WITH_EFFECTS = ("If", "While", "StatefulPartitionedCall")
_SUMS = ("AddN", "AddV2", "Sub")
_KEEPING_ZEROS = ("Cast", "Identity", "Mul", "Neg", "RealDiv", "Reshape")  # of their first input


class Kind(enum.Enum):
    STEPS = "one entry for each slot, filler included, on the first axis"
    GRADIENT = "the same, with zeros for filler"
    CUT = "real steps alone, from `cut_to_real`"
    SIZE = "integers that come from the number of slots"
    INNER = "integers that come from the splits of inner rows, some of which are filler"


_FLAT, _COUNTS = (Kind.STEPS, Kind.GRADIENT), (Kind.SIZE, Kind.INNER)
# None is for a tensor that filler doesn't affect, and an operation is the one that spoilt it.
State: TypeAlias = Kind | tf.Operation | None


class Filler:
    """What the filler means to each tensor of a graph."""

    def __init__(self, graph: tf.Graph) -> None:
        self._states: dict[str, State] = {}
        self._had_steps: set[str] = set()  # the scopes that opened flat values
        # A user's `custom_gradient` on flat values. A tape outside would run it unwatched.
        self.custom_gradient: str | None = None
        spoilt_float = None
        for op in graph.get_operations():
            given = [self._states.get(x.name) for x in op.inputs]
            if op.type == "IdentityN":
                results = given
                if Kind.STEPS in given and not (is_silu(op) or _is_ours(op)):
                    self.custom_gradient = _name_of(op)
            else:
                results = [self._state(op, y, given) for y in op.outputs]
            for y, state in zip(op.outputs, results, strict=True):
                self._states[y.name] = state
                if isinstance(state, tf.Operation) and y.dtype.is_floating:
                    spoilt_float = spoilt_float or state
            # A gradient shows no link to its target, so any spoilt float may be that.
            if spoilt_float and gradient_scope(op)[0]:
                raise _refusal(spoilt_float)
            has_effect = op.type in _WITH_EFFECTS or not op.outputs
            if has_effect and any(given) and not (op.type == "Assert" or is_guarded_assert(op)):
                raise _refusal(_first_spoilt(given) or op)

    def is_steps(self, x: tf.Tensor) -> bool:
        return self._states.get(x.name) in (*_FLAT, Kind.CUT)

    def is_count(self, x: tf.Tensor) -> bool:
        return self._states.get(x.name) in _COUNTS

    def check_result(self, y: Any) -> None:
        """Refuse a result of the function that filler would change."""
        parts: list[tuple[Any, tuple[Kind, ...]]] = [(y, (Kind.CUT,))]
        if isinstance(y, tf.RaggedTensor):
            parts = [(y.flat_values, _FLAT), *((x, (Kind.INNER,)) for x in y.nested_row_splits)]
        for x, allowed in parts:
            for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(x, expand_composites=True)):
                state = self._states.get(tensor.name)
                if isinstance(state, tf.Operation):
                    raise _refusal(state)
                if state not in (None, *allowed):
                    raise ValueError(
                        "Under `tfops.jit`, a result must not hold or count the filler in "
                        "`flat_values`. Return `x.with_flat_values(...)`, and count steps with "
                        f"`x.row_lengths()`. Received: `{tensor.op.name}`, of shape {tensor.shape}"
                    )

    def _state(self, op: tf.Operation, y: tf.Tensor, given: list[State]) -> State:
        if not given:
            return None
        if spoilt := _first_spoilt(given):
            return spoilt
        order, name = gradient_scope(op)
        if room.OWN in name:
            given = [None if x is Kind.INNER else x for x in given]
        if scope := _SCOPES.match(name):
            return self._in_scope(op, given, scope[1], scope[2], order)
        if not any(given):
            return None
        if order or BACKWARD in name:
            return _in_gradient(op, y, given)
        if Kind.CUT in given:
            return _from_cut(op, y, given)
        if not any(x in _FLAT for x in given):
            return _from_counts(op, y, given)
        return _from_flat(op, y, given)

    def _in_scope(
        self, op: tf.Operation, given: list[State], scope: str, mark: str, order: int
    ) -> State:
        """For an op that opens or closes flat values. In a gradient, the two change places."""
        if mark == room.INNER:
            return Kind.INNER
        if mark == room.CUT:
            return None if order else Kind.CUT
        if Kind.SIZE in given and not order:
            return op
        if mark == room.FIT:
            flat = any(x in _FLAT for x in given)
            return (Kind.GRADIENT if order else Kind.STEPS) if flat else None
        if mark == room.CLOSE:
            return None if order % 2 else Kind.GRADIENT if order else Kind.STEPS
        if any(x in _FLAT for x in given) and not order:
            self._had_steps.add(scope)
        return Kind.GRADIENT if order % 2 and scope in self._had_steps else None


def _first_spoilt(given: list[State]) -> tf.Operation | None:
    return next((x for x in given if isinstance(x, tf.Operation)), None)


def _from_flat(op: tf.Operation, y: tf.Tensor, given: list[State]) -> State:
    if op.type in ("Shape", "ShapeN", "Size"):
        return Kind.SIZE
    counts = [i for i, x in enumerate(given) if x in _COUNTS]
    sized = not counts or (op.type in ("Reshape", "BroadcastTo") and counts == [1])
    if not (sized and treats_slots_alone(op, [x in _FLAT for x in given], y)):
        return None if op.type == "Sum" and given == [Kind.GRADIENT, None] else op
    zeros = [x is Kind.GRADIENT for x in given]
    kept = (op.type in _KEEPING_ZEROS and zeros[0]) or (op.type == "Mul" and zeros[1])
    kept = kept or op.type == "ZerosLike" or (op.type in _SUMS and all(zeros))
    return Kind.GRADIENT if kept else Kind.STEPS


def _in_gradient(op: tf.Operation, y: tf.Tensor, given: list[State]) -> State:
    """For an op of one of TensorFlow's gradients, which are linear in the gradient that arrives."""
    if not any(x in _FLAT for x in given):
        return None
    zeros = Kind.GRADIENT in given and not (op.type in _SUMS and Kind.STEPS in given)
    zeros = zeros or op.type == "ZerosLike"
    has_slots = y.shape.rank is None or y.shape[:1].as_list() == [None]
    if has_slots and not makes_indexed_slices(op):
        return Kind.GRADIENT if zeros else Kind.STEPS
    return None if zeros or not y.dtype.is_floating else op


def _from_cut(op: tf.Operation, y: tf.Tensor, given: list[State]) -> State:
    if any(x in _FLAT for x in given) or not suits_cut_steps(op, [x is Kind.CUT for x in given], y):
        return op
    return None if y.shape.is_fully_defined() else Kind.CUT


def _from_counts(op: tf.Operation, y: tf.Tensor, given: list[State]) -> State:
    """For an op that gets the number of slots, but no flat values."""
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape" and not any(given[1:]):
        begin, stride = (tf.get_static_value(op.inputs[i]) for i in (1, 3))
        from_start = op.get_attr("begin_mask") or begin is None or stride is None or stride[0] < 0
        if not from_start and begin[0] % op.inputs[0].shape[0]:  # the size of another axis
            return None
    place = FROM_SHAPE.get(op.type)
    if place is not None and [i for i, x in enumerate(given) if x] == [place]:
        if not (given[place] is Kind.SIZE and y.shape.rank and y.shape[1:].is_fully_defined()):
            return op
        zeros = op.type == "Fill" and tf.get_static_value(op.inputs[1]) == 0
        return Kind.GRADIENT if zeros else Kind.STEPS
    if y.dtype.is_integer or y.dtype.is_bool:
        return Kind.SIZE if Kind.SIZE in given else Kind.INNER
    return op


def _is_ours(op: tf.Operation) -> bool:
    return op.name.rpartition("/")[0].rstrip("_0123456789").endswith(room.OWN)


def _name_of(op: tf.Operation) -> str:
    return "/".join(x for x in op.name.split("/") if not x.startswith("tfops_"))


def _refusal(op: tf.Operation) -> ValueError:
    if gradient_scope(op)[0]:
        return ValueError(
            "Under `tfops.jit`, the filler in `flat_values` must get no gradient. Sum a tape's "
            "target with `SequencePool` or `PerStepLoss`, and make a custom gradient a product "
            f"with the one that it gets. Received: the op `{_name_of(op)}`, a {op.type}"
        )
    return ValueError(
        "Under `tfops.jit`, code that gets ragged rows must be known to treat each step alone, "
        "since filler is added to their `flat_values`. To look across steps, use a tfops layer or "
        "`tfops.raw`: `SequencePool` for a sum or a mean, `SequenceExpand` for a row's vector, "
        "`SequenceGather` to pick steps. Put a norm in `PerStep`, alone or in a Sequential or "
        "Functional model, a loss in `PerStepLoss`, and an activity regularizer on the tfops "
        f"layer. Received: the op `{_name_of(op)}`, a {op.type}"
    )
