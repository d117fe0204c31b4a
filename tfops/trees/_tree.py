"""One tree, as plain lists."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfops.trees import _structure, _views
from tfops.trees._features import as_array, feature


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
        _structure.check_labels("`labels` must be strings", labels)
        _structure.check_no_cycle("parents", parents, labels)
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

    def pretty(self, notes: Any = None) -> str:
        """An indented text with a line for each node, cut short after 1,000.

        Args:
            notes: `[nodes]` values to show after the labels, such as predicted classes.
        """
        return _views.as_text(self.labels, self.parents, notes)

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
            and all(np.array_equal(as_array(mine[name]), as_array(theirs[name])) for name in mine)
        )

    def __repr__(self) -> str:
        features = f", features={self.features!r}" if self.features else ""
        return f"Tree(labels={self.labels!r}, parents={self.parents!r}{features})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sources": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"features": {}, "sources": None, **state})
