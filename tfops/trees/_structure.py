"""Checking and walking a list of parents."""

import numbers
import reprlib
from collections.abc import Iterable, Sequence, Sized
from typing import Any


def check_length(name: str, values: Sized, count: int) -> None:
    if len(values) != count:
        raise ValueError(
            f"`{name}` must have an entry for each label. "
            f"Received: {len(values)} for {count} labels"
        )


def indices(name: str, values: Iterable[Any], root: int, count: int) -> list[int]:
    """Check for `count` references to nodes, which are numbered from `root + 1`."""
    values = list(values)
    check_length(name, values, count)
    for node, value in enumerate(values):
        if not isinstance(value, int | numbers.Integral) or not root <= int(value) <= root + count:
            raise ValueError(
                f"`{name}` must hold integers from {root + 1} to {root + count}, or {root} for a "
                f"root. Received: {value!r} at index {node}"
            )
    return list(map(int, values))


def node_on_cycle(parents: Sequence[int]) -> int | None:
    reached_from = [-1] * len(parents)
    for start in range(len(parents)):
        node = start
        while node >= 0 and reached_from[node] < 0:
            reached_from[node], node = start, parents[node]
        if node >= 0 and reached_from[node] == start:
            return node
    return None


def check_no_cycle(
    name: str, parents: Sequence[int], labels: Sequence[Any], hint: str = ""
) -> None:
    """`name` is the argument that the `parents` came from."""
    if (node := node_on_cycle(parents)) is not None:
        raise ValueError(
            f"`{name}` must have no cycle.{hint} "
            f"Received: one through {reprlib.repr(labels[node])}, at index {node}"
        )


def check_labels(rule: str, labels: Sequence[Any]) -> None:
    for node, label in enumerate(labels):
        if not isinstance(label, str):
            raise TypeError(f"{rule}. Received: {reprlib.repr(label)} at index {node}")


def preorder(parents: Sequence[int]) -> list[int]:
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]  # the roots come last
    for node, parent in enumerate(parents):
        children[parent].append(node)
    order, pending = [], children[-1][::-1]
    while pending:
        order.append(pending.pop())
        pending += reversed(children[order[-1]])
    return order


def depths(parents: Sequence[int]) -> list[int]:
    found = [0] * len(parents) + [-1]
    for node in preorder(parents):
        found[node] = found[parents[node]] + 1
    return found[:-1]


def leaf_counts(parents: Sequence[int]) -> list[int]:
    found = [0] * (len(parents) + 1)
    for node in reversed(preorder(parents)):
        found[node] = found[node] or 1
        found[parents[node]] += found[node]
    return found[:-1]
