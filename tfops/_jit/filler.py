"""Following the filler through a traced graph, to refuse any code that would count it.

tfops's own ops leave filler out. Any other op that gets flat values must be known to treat each
slot alone, as `tf.tanh` or a product with a kernel does. Otherwise its result is *spoilt*, and the
function is refused if that result is returned or stored.

Gradients need no rules. Filler gets a gradient of zero, so it adds nothing to that of a weight.
"""

import enum
import re
from typing import Any, TypeAlias

import tensorflow as tf

from tfops._core import room
from tfops._core.op import BACKWARD
from tfops._core.private import gradient_scope, is_guarded_assert, makes_indexed_slices
from tfops._jit.slotwise import FROM_SHAPE, treats_slots_alone

_SCOPES = re.compile(rf"(.*(?:^|/)({room.OPEN}|{room.CLOSE}|{room.FIT}|{room.INNER})(?:_\d+)?)/")
_WITH_EFFECTS = ("If", "While", "StatefulPartitionedCall")


class Kind(enum.Enum):
    STEPS = "one entry for each slot, filler included, on the first axis"
    SIZE = "integers that come from the number of slots"
    INNER = "integers that come from the splits of inner rows, some of which are filler"


# None is for a tensor that filler doesn't affect, and an operation is the one that spoilt it.
State: TypeAlias = Kind | tf.Operation | None


class Filler:
    """What the filler means to each tensor of a graph."""

    def __init__(self, graph: tf.Graph) -> None:
        self._states: dict[str, State] = {}
        self._had_steps: set[str] = set()  # the scopes that opened flat values
        for op in graph.get_operations():
            given = [self._states.get(x.name) for x in op.inputs]
            if op.type == "IdentityN":
                results = given
            else:
                results = [self._state(op, y, given) for y in op.outputs]
            self._states |= {y.name: x for y, x in zip(op.outputs, results, strict=True) if x}
            has_effect = op.type in _WITH_EFFECTS or not op.outputs
            if has_effect and any(given) and not (op.type == "Assert" or is_guarded_assert(op)):
                raise _refusal(_first_spoilt(given) or op)

    def is_steps(self, x: tf.Tensor) -> bool:
        return self._states.get(x.name) is Kind.STEPS

    def is_count(self, x: tf.Tensor) -> bool:
        return self._states.get(x.name) in (Kind.SIZE, Kind.INNER)

    def check_result(self, y: Any) -> None:
        """Refuse a result of the function that filler would change."""
        parts: list[tuple[Any, State]] = [(y, None)]
        if isinstance(y, tf.RaggedTensor):
            parts = [(y.flat_values, Kind.STEPS), *((x, Kind.INNER) for x in y.nested_row_splits)]
        for x, allowed in parts:
            for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(x, expand_composites=True)):
                state = self._states.get(tensor.name)
                if isinstance(state, tf.Operation):
                    raise _refusal(state)
                if state not in (None, allowed):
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
            has_slots = y.shape.rank is None or y.shape[:1].as_list() == [None]
            return Kind.STEPS if has_slots and not makes_indexed_slices(op) else None
        if Kind.STEPS not in given:
            return _from_counts(op, y, given)
        if op.type in ("Shape", "ShapeN", "Size"):
            return Kind.SIZE
        steps = [x is Kind.STEPS for x in given]
        counts = [i for i, x in enumerate(given) if x in (Kind.SIZE, Kind.INNER)]
        sized = not counts or (op.type in ("Reshape", "BroadcastTo") and counts == [1])
        return Kind.STEPS if sized and treats_slots_alone(op, steps, y) else op

    def _in_scope(
        self, op: tf.Operation, given: list[State], scope: str, kind: str, order: int
    ) -> State:
        """For an op that opens or closes flat values. In a gradient, the two change places."""
        if kind == room.INNER:
            return Kind.INNER
        if Kind.SIZE in given and not order:
            return op
        if kind == room.FIT:
            return Kind.STEPS if Kind.STEPS in given else None
        if kind == room.CLOSE:
            return None if order % 2 else Kind.STEPS
        if Kind.STEPS in given and not order:
            self._had_steps.add(scope)
        return Kind.STEPS if order % 2 and scope in self._had_steps else None


def _first_spoilt(given: list[State]) -> tf.Operation | None:
    return next((x for x in given if isinstance(x, tf.Operation)), None)


def _from_counts(op: tf.Operation, y: tf.Tensor, given: list[State]) -> State:
    """For an op that gets the number of slots, but no flat values."""
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape" and not any(given[1:]):
        begin, stride = (tf.get_static_value(op.inputs[i]) for i in (1, 3))
        from_start = op.get_attr("begin_mask") or begin is None or stride is None or stride[0] < 0
        if not from_start and begin[0] % op.inputs[0].shape[0]:  # the size of another axis
            return None
    place = FROM_SHAPE.get(op.type)
    if place is not None and [i for i, x in enumerate(given) if x] == [place]:
        per_slot = given[place] is Kind.SIZE and y.shape.rank and y.shape[1:].is_fully_defined()
        return Kind.STEPS if per_slot else op
    if y.dtype.is_integer or y.dtype.is_bool:
        return Kind.SIZE if Kind.SIZE in given else Kind.INNER
    return op


def _refusal(op: tf.Operation) -> ValueError:
    name = "/".join(x for x in op.name.split("/") if not x.startswith("tfops_"))
    return ValueError(
        "Under `tfops.jit`, code that gets ragged rows must treat each step alone, since filler is "
        "added to their `flat_values`. To look across steps, use a tfops layer or `tfops.raw`: "
        "`SequencePool` for a sum or a mean, `SequenceExpand` for a row's vector, `SequenceGather` "
        "to pick steps. Put a norm in `PerStep`, a loss in `PerStepLoss`, and an activity "
        f"regularizer on the tfops layer. Received: the op `{name}`, a {op.type}"
    )
