"""Pooling each tree of a ragged batch."""

from typing import Any

import tensorflow as tf

from tfops._core import checks
from tfops._core.rows import with_innermost
from tfops._core.tracing import no_autograph
from tfops._ops.tree.links import check_trees
from tfops._ops.tree.pool import POOL_TYPES, check_top_fraction, pool


@no_autograph
def tree_pool(
    nodes: tf.RaggedTensor,
    parents: Any,
    pool_type: str = "max",
    *,
    top_fraction: float = 0.6,
    pad_value: float = 0.0,
    validate: bool = True,
    edge_set: Any = None,
) -> tf.Tensor:
    """Reduce each tree or forest to one vector.

    `"three_way"` is from Mou et al. (arXiv:1409.5718). The top holds the nodes whose depth, from 0,
    is below `top_fraction` times the row's number of levels. A lower node is left if the root's
    child that it comes under, or is, has the position `p <= 0.5`, and right if `p >= 0.5`.

    Args:
        nodes, parents, validate, edge_set: As for `ragged_tree_conv`, which defines `p`.
        pool_type: `"max"`, `"sum"`, `"average"`, `"mean"` or `"sqrt"`, as for `sequence_pool`;
            `"root"`, the mean of the roots; or `"three_way"`, the maxima of the top, the lower
            left and the lower right, end to end.
        top_fraction: From 0 to 1, for `"three_way"`.
        pad_value: The result for an empty row or part.

    Returns:
        `[rows, features]`, or `[rows, 3 * features]` for `"three_way"`.

    >>> nodes = tf.ragged.constant([[[1.0], [2.0], [3.0]]], ragged_rank=1)
    >>> parents = tf.ragged.constant([[-1, 0, 0]])
    >>> tfops.raw.tree_pool(nodes, parents, "three_way", top_fraction=0.5).numpy().tolist()
    [[1.0, 2.0, 3.0]]
    """
    pooled = pool(
        nodes,
        check_trees(nodes, parents, edge_set),
        pool_type=checks.choice("pool_type", pool_type, POOL_TYPES),
        top_fraction=check_top_fraction(top_fraction),
        pad_value=repr(checks.number("pad_value", pad_value)),
        validate=bool(validate),
    )
    return with_innermost(nodes, pooled, None)
