"""Running a layer on the rows of each length by themselves, so that it sees no padding."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import pad_to, with_shape
from tfops._keras import stored
from tfops._keras.arguments import Arguments
from tfops._keras.following import Masked
from tfops._keras.lost_masks import without_padding
from tfops._keras.private import Substitution, logits_of, set_logits, with_logits, with_mask
from tfops._keras.shapes import is_ragged
from tfops._keras.sublayers import walk

RULE = (
    "`layer` isn't known to follow a mask, so it runs on the rows of each length by themselves, "
    "and must not {}. If it does follow its mask, pass `follows_mask=True`; otherwise take that "
    "part out of the OnPadded. Received: {}"
)


def obstacle(layer: keras.Layer, given: Arguments, unpadded: list[Any]) -> str | None:
    """Why `layer` can't run on some of the rows at a time. `unpadded` are its dense arguments."""
    for _, x in walk(layer):
        counts = isinstance(x, keras.layers.BatchNormalization) and x.trainable and given.training
        if counts or getattr(x, "stateful", False):
            found = f"the {type(x).__name__} `{x.name}`"
            return RULE.format("keep statistics or state of the whole batch", found)
    states = {id(x) for x in given.named("initial_state")}
    for x in unpadded:
        in_line = not is_ragged(given.first) or x.dtype == tf.bool  # it may go step by step
        if id(x) not in states and len(x.shape) > 1 and in_line:
            found = f"a dense argument of shape {x.shape} with no mask"
            return RULE.format("take an argument that may have padding of its own", found)
    return None


class _Watching(Substitution):
    """A scope that collects losses, and notes which float weights are assigned to."""

    def __init__(self) -> None:
        super().__init__([])
        self.assigned: list[keras.Variable] = []

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if keras.backend.is_float_dtype(update[0].dtype):
            self.assigned.append(update[0])
        super().add_update(update)


def run_by_length(
    wrapper: Any, given: Arguments, padded: dict[int, Masked], have_steps: tuple[bool, ...]
) -> Any:
    """What the layer of `wrapper` would give for the `padded` arguments if it followed masks."""
    masks = {key: mask for key, (_, mask) in padded.items() if mask is not None}
    lengths = tf.stack([tf.reduce_sum(tf.cast(mask, tf.int32), 1) for mask in masks.values()], 1)
    rows, width = tf.unstack(tf.shape(masks[id(given.first)]), 2)
    kinds, kind_of = tf.raw_ops.UniqueV2(x=lengths, axis=[0])
    count = tf.maximum(tf.shape(kinds)[0], 1)  # a batch with no rows still gives the shapes
    kinds, order = pad_to(kinds, count), tf.argsort(kind_of, stable=True)
    message = "Each argument must have a row for each row of the first. Received: {} for {} rows"
    tensors = {
        key: checks.same_sizes(x, tf.shape(x)[0], rows, message) if x.shape.rank else x
        for key, (x, _) in padded.items()
    }
    structure: list[Any] = []
    found_logits: list[bool] = []

    def run(kind: tf.Tensor) -> list[tf.Tensor]:
        members = tf.where(tf.equal(kind_of, kind))[:, 0]
        # An empty row keeps one masked step, since a recurrent layer needs a step.
        cuts = dict(zip(masks, tf.unstack(tf.maximum(kinds[kind], 1), len(masks)), strict=True))

        def part(x: tf.Tensor, key: int) -> tf.Tensor:
            x = x[:, : cuts[key]] if key in cuts else x
            return tf.gather(x, members) if x.shape.rank else x

        own = {key: part(mask, key) for key, mask in masks.items()}
        parts = {key: part(x, key) for key, x in tensors.items()}
        parts |= {key: with_mask(parts[key], mask) for key, mask in own.items()}
        with _Watching() as scope, without_padding():
            outputs = given.call(lambda x: parts[id(x)], lambda x: own.get(id(x)))
        _check_state(wrapper, scope.assigned)
        structure[:] = [keras.tree.map_structure(lambda _: 0, outputs)]
        results = []
        for y, has_steps in zip(keras.tree.flatten(outputs), have_steps, strict=True):
            if has_steps:
                y = with_logits(lambda x: _widened(x, own[id(given.first)], width), y)
            results.append(y)
        logits = [logits_of(y) for y in results]
        found_logits[:] = [x is not None for x in logits]
        share = tf.size(members) / tf.maximum(rows, 1)
        losses = [tf.reshape(loss * tf.cast(share, loss.dtype), [1]) for loss in scope.losses]
        return [*results, *(x for x in logits if x is not None), *losses]

    joined, back = iter(_joined(run, count)), tf.math.invert_permutation(order)
    results = [tf.gather(next(joined), back) for _ in have_steps]
    for y, has_logits in zip(results, found_logits, strict=True):
        if has_logits:
            set_logits(y, tf.gather(next(joined), back))
    for losses in joined:
        wrapper.add_loss(tf.reduce_sum(losses))
    return keras.tree.pack_sequence_as(structure[0], results)


def _widened(y: tf.Tensor, mask: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return pad_to(checks.same_steps("outputs", y, mask, "the first argument"), width, 1)


def _joined(run: Callable[[tf.Tensor], list[tf.Tensor]], count: tf.Tensor) -> list[tf.Tensor]:
    """The results of `run(0)` to `run(count - 1)`, each joined along its first axis."""
    if tf.executing_eagerly():
        return [tf.concat(parts, 0) for parts in zip(*map(run, tf.range(count)), strict=True)]
    # Traced apart from the loop, which must know the dtypes before it starts.
    body = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
    specs = body.structured_outputs

    def step(i: tf.Tensor, arrays: list[tf.TensorArray]) -> Any:
        return i + 1, [array.write(i, y) for array, y in zip(arrays, body(i), strict=True)]

    arrays = [tf.TensorArray(y.dtype, count, infer_shape=False) for y in specs]
    arrays = tf.while_loop(lambda i, _: i < count, step, (0, arrays), parallel_iterations=1)[1]
    return [
        with_shape(a.concat(), [None, *y.shape[1:]]) for a, y in zip(arrays, specs, strict=True)
    ]


def _check_state(wrapper: Any, assigned: list[keras.Variable]) -> None:
    """Metrics and a spectral norm's vectors may be updated any number of times."""
    layers = [x for _, x in walk(wrapper.layer)]
    free = {id(x) for metric in wrapper.layer.metrics for x in metric.variables}
    free |= {id(x) for layer in layers for x in getattr(layer, "_vectors", ())}
    if changed := [x.path for x in assigned if id(x) not in free]:
        rule = RULE.format("keep statistics or state of the whole batch", f"updates of {changed}")
        stored.refuse(wrapper, rule)
