"""The base of the layers that are called on `[nodes, parents]` or `[nodes, edge_set]`."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import on_host
from tfops._core.packing import as_rows
from tfops._keras import stored
from tfops._keras.private import masks_of
from tfops._keras.shapes import Shape, comes_later, shapes_of
from tfops._keras.step_layer import StepLayer
from tfops._keras.steps import Steps
from tfops.raw._tree.links import (
    PADDING_RULE,
    check_edge_set,
    keep_numbering,
    node_mask,
    only_padding,
)


def as_matrix(initializer: Any) -> Any:
    """Show a `[features, sides, ...]` kernel's initializer a matrix, for the right fans."""

    def initialize(shape: tuple[int, ...], dtype: Any = None) -> tf.Tensor:
        if isinstance(initializer, keras.initializers.Constant):
            return initializer(shape, dtype=dtype)  # its value may be a whole kernel
        matrix = (shape[0] * shape[1], math.prod(shape[2:]))
        return tf.reshape(initializer(matrix, dtype=dtype), shape)

    return initialize


class TreeLayer(StepLayer):
    """Reads ragged or padded trees as ragged ones."""

    validate: bool

    def _checks_values(self, inputs: Any, **options: Any) -> bool:
        return self.validate

    def _read(self, inputs: Sequence[Any], mask: Any) -> tuple[Steps, dict[str, Any]]:
        """The real nodes, and the arguments `parents` and `edge_set` of a raw op."""
        self._check_nodes(inputs)
        nodes, links = inputs
        mask = self._node_mask(inputs, masks_of(nodes, mask)[0])
        steps = self._steps(nodes, mask)
        edge_set, parents = (links, None) if links.shape.rank == 3 else (None, links)
        if parents is not None:
            if mask is not None and steps.padded != isinstance(parents, tf.RaggedTensor):
                parents = checks.same_steps("parents", parents, nodes, "the nodes")
                parents = keep_numbering(parents, mask)
                if steps.padded:
                    given = parents
                    parents = stored.checked(
                        self, lambda: only_padding(given, mask), lambda: given, PADDING_RULE
                    )
                parents = steps.select(parents)
            parents = as_rows(parents)
        return steps, {"parents": parents, "edge_set": edge_set}

    def _check_nodes(self, inputs: Sequence[Any]) -> None:
        built_for = self.kernel.shape[0] if hasattr(self, "kernel") else None
        self._node_features(shapes_of(inputs), built_for)
        checks.floats("nodes", inputs[0])

    def _can_keep_shapes(self) -> bool:
        return False

    def _node_mask(self, inputs: Sequence[Any], mask: Any) -> Any:
        nodes, links = inputs
        if len(links.shape) == 2 or isinstance(nodes, tf.RaggedTensor):
            return mask
        if comes_later(nodes):
            return None
        if mask is not None:
            mask = on_host(tf.cast)(checks.same_steps("mask", mask, nodes, "the nodes"), tf.bool)
        return node_mask(nodes, check_edge_set(links), mask)

    def compute_mask(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        return self._node_mask(inputs, keras.tree.flatten(mask)[0])

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        self._node_features(input_shape)
        return tuple(input_shape[0])

    def _node_features(self, input_shape: Sequence[Shape], built_for: int | None = None) -> int:
        ranks = [len(x) if isinstance(x, Sequence | tf.TensorShape) else None for x in input_shape]
        if ranks not in ([3, 2], [3, 3]):
            raise ValueError(
                f"`{self.name}` must be called on [nodes, parents] or [nodes, edge_set], of shapes "
                "[rows, nodes, features], [rows, nodes] and [rows, edges, 2]. "
                f"Received: shapes {input_shape}"
            )
        return self._features(input_shape[0], built_for)
