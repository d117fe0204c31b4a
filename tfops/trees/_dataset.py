"""A stream of trees as a `tf.data.Dataset`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfops.trees._batch import batch
from tfops.trees._tree import Tree


def to_dataset(read: Callable[[], Iterable[Any]], features: Sequence[str] = ()) -> tf.data.Dataset:
    """A dataset of single trees, each as `(labels, parents)` and then its `features`.

    Batch it with `ragged_batch` or `tfops.batch_by_steps`. The first tree sets the dtypes.

    Args:
        read: A function that gives the trees, such as a generator that reads files. It is called
            once now, for the first tree, and again for each epoch. It may give pairs
            `(tree, target)`, with a target of a fixed shape, and each example is then
            `((labels, parents, ...), target)`. For a target at each node, use a feature.
        features: As for `batch`.

    >>> def read():
    ...     yield tfops.trees.Tree(["a", "b"], [-1, 0]), 1
    >>> [((labels, parents), target)] = tfops.trees.to_dataset(read).ragged_batch(8)
    >>> parents.to_list(), target.numpy().tolist()
    ([[-1, 0]], [1])
    """
    if not callable(read):
        raise TypeError(
            "`read` must be a function that gives the trees, such as `lambda: trees`. "
            f"Received: a {type(read).__name__}"
        )

    def example(item: Any) -> Any:
        tree, *target = item if isinstance(item, tuple) and len(item) == 2 else [item]
        if not isinstance(tree, Tree):
            raise TypeError(
                "`read` must give `Tree`s, or pairs `(tree, target)`. "
                f"Received: a {type(tree).__name__}"
            )
        parts = tuple(x.values for x in batch([tree], features))
        return (parts, tf.convert_to_tensor(target[0])) if target else parts

    found = iter(read())
    if found is read():
        raise ValueError("`read` must start afresh each time. Received: the same iterator twice")
    if (first := next(found, None)) is None:
        raise ValueError("`read` must give at least one tree. Received: none")
    parts, *target = example(first) if isinstance(first, tuple) else [example(first)]
    specs: Any = tuple(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in parts)
    specs = (specs, tf.TensorSpec.from_tensor(target[0])) if target else specs

    def checked(item: Any) -> Any:
        found = example(item)
        for x, spec in zip(*map(tf.nest.flatten, (found, specs)), strict=True):
            if x.dtype != spec.dtype and not spec.dtype.is_floating and tf.size(x):
                raise ValueError(
                    "`read` must give features and targets of the dtypes that its first tree has. "
                    f"Received: {x.dtype.name} after {spec.dtype.name}"
                )
        return found

    return tf.data.Dataset.from_generator(lambda: map(checked, read()), output_signature=specs)
