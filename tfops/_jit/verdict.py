"""Bringing checks on values out of an XLA program, which would drop them.

The program returns a *verdict*: the number of the first check that failed, and the numbers for its
message. The plain step around the program raises the error.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from tfops._core.indexing import first_of, on_host
from tfops._core.op import BACKWARD
from tfops._core.private import gradient_scope, is_guarded_assert

NUMBERS = 4  # the most that a message shows


class Check(NamedTuple):
    holds: tf.Tensor
    parts: list[str | tf.Tensor]  # of the message


def checks_in(
    graph: tf.Graph,
    counts_filler: Callable[[tf.Tensor], bool],
    is_steps: Callable[[tf.Tensor], bool],
) -> list[Check]:
    """All that would raise if the graph weren't compiled, in order.

    An assertion about the number of slots is left out, since filler would make it fail.
    """
    found = []
    for op in graph.get_operations():
        if op.type == "Assert" or is_guarded_assert(op):
            if not counts_filler(op.inputs[0]):
                found.append(Check(op.inputs[0], _parts(op)))
        elif op.type == "SparseSoftmaxCrossEntropyWithLogits":
            found.append(_in_range(op, "A label", op.inputs[1], tf.shape(op.inputs[0])[1]))
        elif op.type == "CheckNumerics":
            message = f"{op.get_attr('message').decode()} : Tensor had NaN or Inf values"
            found.append(Check(tf.math.is_finite(op.inputs[0]), [message]))
        elif _is_a_users_gather(op, is_steps):
            table = op.inputs[0]
            if op.type == "ResourceGather":
                size = tf.raw_ops.VariableShape(input=table)[op.get_attr("batch_dims")]
            else:
                size = tf.shape(table)[op.inputs[2]]
            found.append(_in_range(op, "An index", op.inputs[1], size))
    return found


def _parts(op: tf.Operation) -> list[str | tf.Tensor]:
    if op.type != "Assert":
        return [f"The assertion `{op.name.removesuffix('/Assert/AssertGuard')}` failed"]

    def part(x: tf.Tensor) -> str | tf.Tensor:
        if x.dtype == tf.string and x.shape.rank == 0 and x.op.type == "Const":
            return x.op.get_attr("value").string_val[0].decode()
        return x if x.dtype.is_integer and x.shape.rank == 0 else "..."

    return list(map(part, op.inputs[1:]))


def _is_a_users_gather(op: tf.Operation, is_steps: Callable[[tf.Tensor], bool]) -> bool:
    """Such as an embedding's. Those of gradients and of tfops's own ops stay in range."""
    if op.type not in ("GatherV2", "ResourceGather") or op.inputs[1].op.type == "Const":
        return False
    if gradient_scope(op)[0] or BACKWARD in op.name:
        return False
    table = op.inputs[0].op
    while table.type in ("Cast", "Identity"):
        table = table.inputs[0].op
    of_weights = op.type == "ResourceGather" or table.type == "ReadVariableOp"
    return of_weights or is_steps(op.inputs[1]) or "tfops_" not in op.name


def _in_range(op: tf.Operation, what: str, ids: tf.Tensor, size: tf.Tensor) -> Check:
    """XLA would clip such an index, and give NaN for such a label."""
    ids, size = tf.cast(ids, tf.int64), tf.cast(size, tf.int64)
    wrong = (ids < 0) | (ids >= size)
    example = tf.reduce_max(tf.where(wrong, ids, tf.int64.min))
    rule = f"{what} in `{op.name}` must be at least 0 and below"
    return Check(~tf.reduce_any(wrong), [rule, size, "Received:", example])


def verdict_of(checks: list[Check]) -> tuple[tf.Tensor, list[str]]:
    """The verdict, and each check's message with `{0}`, `{1}`... for its numbers."""
    messages, numbers = [], []
    for check in checks:
        own = [tf.cast(x, tf.int64) for x in check.parts if not isinstance(x, str)][:NUMBERS]
        numbers += own + [tf.constant(0, tf.int64)] * (NUMBERS - len(own))
        messages.append(" ".join(_with_fields(check.parts)))
    first = first_of(~tf.stack([tf.reduce_all(check.holds) for check in checks]))
    table = tf.reshape(tf.stack(numbers), [-1, NUMBERS])
    shown = tf.gather(table, tf.minimum(first, len(checks) - 1))
    return tf.concat([[tf.cast(len(checks) - first, tf.int64)], shown], 0), messages


def _with_fields(parts: list[str | tf.Tensor]) -> Iterator[str]:
    fields = iter(f"{{{i}}}" for i in range(NUMBERS))
    return (x if isinstance(x, str) else next(fields, "...") for x in parts)


def passed(verdict: tf.Tensor) -> tf.Tensor:
    """The verdict counts the checks from the last, so 0 is for none."""
    return tf.equal(verdict[0], 0)


@on_host
def enforced(verdict: tf.Tensor, messages: list[str]) -> tf.Tensor:
    """A 0, once the verdict is known to be good."""
    verdict = tf.identity(verdict)  # the one copy to the host
    message = tf.gather(["", *reversed(messages)], verdict[0])
    for i, number in enumerate(tf.unstack(tf.strings.as_string(verdict[1:]), NUMBERS)):
        message = tf.strings.regex_replace(message, rf"\{{{i}\}}", number)
    with tf.control_dependencies([tf.raw_ops.Assert(condition=passed(verdict), data=[message])]):
        return tf.identity(verdict[0])
