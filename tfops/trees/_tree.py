"""One tree, as plain lists."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfops.trees import _structure, _views


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """One tree or forest. Siblings are in the order of their nodes.

    Args:
        labels: `[nodes]` strings.
        parents: `[nodes]`: each node's parent as an index from 0, or -1 for a root.
        features: For each name, a list or an array with one value or vector for each node.
        sources: `[nodes]`: the objects that the nodes came from, which the readers fill in.
            Equality, `repr`, pickling and the `copy` module leave them out.

    `dataclasses.replace(tree, features=...)` adds features to a tree that a reader made.

    >>> tree = tfops.trees.Tree(["+", "1", "2"], [-1, 0, 0], {"value": [3, 1, 2]})
    >>> len(tree), tree.depths, tree.leaf_counts
    (3, [0, 1, 1], [2, 1, 1])
    >>> print(tree.pretty())
    +
      1
      2
    """

    __module__ = "tfops.trees"  # which pickles name

    labels: Sequence[str]
    parents: Sequence[int]
    features: Mapping[str, Any] | None = None
    sources: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        labels = list(self.labels)
        parents = _structure.indices("parents", self.parents, -1, len(labels))
        for node, label in enumerate(labels):
            if not isinstance(label, str):
                raise TypeError(f"`labels` must be strings. Received: {label!r} at index {node}")
        _structure.check_no_cycle(parents)
        if not isinstance(self.features, Mapping | None):
            raise TypeError(
                f"`features` must map names to values. Received: a {type(self.features).__name__}"
            )
        features = {k: feature(k, x, len(labels)) for k, x in (self.features or {}).items()}
        sources = None if self.sources is None else list(self.sources)
        if sources is not None:
            _structure.check_length("sources", sources, len(labels))
        vars(self).update(labels=labels, parents=parents, features=features, sources=sources)

    @property
    def depths(self) -> list[int]:
        """For each node, the number of its ancestors."""
        return _structure.depths(self.parents)

    @property
    def leaf_counts(self) -> list[int]:
        """For each node, the number of leaves under it. A leaf counts itself."""
        return _structure.leaf_counts(self.parents)

    def pretty(self) -> str:
        """An indented text with a line for each node, cut short after 1,000."""
        return _views.as_text(self.labels, self.parents)

    def draw(self, scores: Any = None) -> str:
        """An SVG that a notebook displays, cut short after 300 nodes.

        Args:
            scores: `[nodes]` numbers, to shade the nodes orange above 0 and blue below it.
        """
        return _views.as_svg(self.labels, self.parents, scores)

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tree):
            return NotImplemented
        mine, theirs = self.features or {}, other.features or {}
        return self is other or (
            (self.labels, self.parents, mine.keys()) == (other.labels, other.parents, theirs.keys())
            and all(np.array_equal(mine[name], theirs[name]) for name in mine)
        )

    def __repr__(self) -> str:
        features = f", features={self.features!r}" if self.features else ""
        return f"Tree(labels={self.labels!r}, parents={self.parents!r}{features})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sources": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"features": {}, "sources": None, **state})


def feature(name: Any, values: Any, count: int) -> Any:
    """Check and copy a feature. An array or a tensor becomes an array, and anything else a list."""
    if not isinstance(name, str):
        raise TypeError(f"The names in `features` must be strings. Received: {name!r}")
    try:
        array = np.array(values)
    except ValueError:  # vectors of unequal length
        array = np.array(None)
    is_text = array.dtype.kind in "OUS" and array.ndim > 0
    if is_text:  # NumPy would turn numbers among strings into strings
        is_text = all(isinstance(x, str | bytes) for x in np.array(values, object).flat)
    if not (is_text or (array.dtype.kind in "biuf" and array.ndim > 0)):
        raise ValueError(
            f"`features[{name!r}]` must hold numbers or strings, with the same shape for each "
            f"node. Received: {reprlib.repr(values)}"
        )
    _structure.check_length(f"features[{name!r}]", array, count)
    return array if hasattr(values, "__array__") else exact(name, array, [values]).tolist()


def exact(name: str, joined: np.ndarray, parts: list[Any]) -> np.ndarray:
    """NumPy joins signed and unsigned 64-bit integers as floats. This keeps them integers."""
    if joined.dtype != float or not joined.size:
        return joined
    whole = []
    for x in (x for part in parts for x in np.array(part, object).flat):
        if not isinstance(x, int | np.integer):
            return joined
        whole.append(int(x))
    if min(whole) < 0 and max(whole) >= 2**63:
        raise ValueError(
            f"The integers of the feature {name!r} must fit one type of 64 bits. "
            f"Received: {min(whole)} to {max(whole)}"
        )
    return np.array(whole, np.int64 if min(whole) < 0 else np.uint64).reshape(joined.shape)
