"""Keras losses and metrics over the steps of ragged labels and predictions."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import aligned, on_host
from tfops._core.rows import row_of, spread
from tfops._core.spare_row import cut_to_real, real_slots, where_real, with_stand_ins
from tfops._keras.base import check_backend, register
from tfops._keras.quirks.callers import fit_has_class_weight
from tfops._keras.quirks.direction import pass_direction
from tfops._keras.quirks.masks import mask_of, with_mask
from tfops._keras.steps import Steps
from tfops._keras.stepwise import scores_steps_alone


@register
class PerStepLoss(keras.Loss):
    """A Keras loss in which every real step is one sample.

    Args:
        loss: A loss, its name, or a function. Its reduction applies to the steps of all rows.
        name: Defaults to that of `loss`.
        class_weight: A dict from class to weight, 1 for a class left out, by which each step's loss
            is multiplied. The `class_weight` of `fit` can't do that: it would weigh whole rows.

    Shapes:
        Labels `[rows, (steps), ...]` and predictions `[rows, (steps), outputs]`, both ragged, or
        both padded with a mask on the predictions. A sample weight is per row or per step.

    >>> labels = tf.ragged.constant([[1.0, 2.0], [], [3.0]])
    >>> predictions = tf.ragged.constant([[[1.0], [2.0]], [], [[6.0]]], ragged_rank=1)
    >>> float(tfops.PerStepLoss("mse")(labels, predictions))
    3.0
    """

    def __init__(
        self, loss: Any, name: str | None = None, class_weight: Mapping[int, float] | None = None
    ) -> None:
        check_backend(self)
        self.class_weight = None if class_weight is None else _check_class_weight(class_weight)
        self.loss = _instance("loss", loss, keras.losses.get)
        if isinstance(self.loss, keras.Loss):
            super().__init__(name or self.loss.name, self.loss.reduction, self.loss.dtype)
        else:
            super().__init__(name or _name_of(self.loss))

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        reduces = self.reduction not in (None, "none")
        alone = reduces and scores_steps_alone(self.loss)
        y_true, y_pred, weights, real = _flatten(y_true, y_pred, sample_weight, alone)
        if real is not None:  # Keras's mean then counts the real steps alone
            y_pred = with_mask(y_pred, real)
        if self.class_weight:
            weights = _weigh_classes(self.class_weight, y_true, weights, self.dtype)
        flat = (y_true, y_pred, weights)
        loss = self.loss(*flat) if isinstance(self.loss, keras.Loss) else super().__call__(*flat)
        # For no samples Keras returns an empty vector, which `fit` can't use.
        return tf.reduce_sum(loss) if reduces else loss

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self.loss(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        weights = {str(key): x for key, x in (self.class_weight or {}).items()} or None
        loss = keras.losses.serialize(self.loss)
        return {"loss": loss, "name": self.name, "class_weight": weights}


@register
class PerStepMetric(keras.Metric):
    """A Keras metric in which every real step is one sample.

    Args:
        metric: A metric, its name, or a function. As in `compile`, `"accuracy"` picks the binary,
            sparse or categorical kind by the shapes.
        name: Defaults to that of `metric`.
        ignore_class: Steps with this label don't count, as in Keras's sparse cross-entropy. Give it
            the same value as the loss.

    Shapes:
        As for `PerStepLoss`.

    >>> labels = tf.ragged.constant([[0, 1], [1]])
    >>> predictions = tf.RaggedTensor.from_row_lengths([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]], [2, 1])
    >>> round(float(tfops.PerStepMetric("accuracy")(labels, predictions)), 3)
    0.667
    """

    def __init__(
        self, metric: Any, name: str | None = None, ignore_class: int | None = None
    ) -> None:
        check_backend(self)
        if ignore_class is not None:
            ignore_class = checks.integer("ignore_class", ignore_class, -(2**63), 2**63 - 1)
        self.ignore_class = ignore_class
        if isinstance(metric, str) and metric.lower() in ("accuracy", "acc"):
            given, inner = metric, keras.metrics.MeanMetricWrapper(_accuracy, name=metric)
        else:
            given = inner = _instance("metric", metric, keras.metrics.get)
            if not isinstance(inner, keras.Metric):
                inner = keras.metrics.MeanMetricWrapper(inner, name=_name_of(inner))
        super().__init__(name=name or (metric if isinstance(metric, str) else inner.name))
        self.metric = inner
        pass_direction(self, inner, rises=isinstance(given, str))
        self._scores_steps_alone = isinstance(given, str) or scores_steps_alone(given)
        self._given = None if given is inner else given

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        *flat, weights, real = _flatten(
            y_true, y_pred, sample_weight, self._scores_steps_alone, self.ignore_class
        )
        if real is not None:
            weights = tf.cast(real, tf.int32) if weights is None else where_real(real, weights)
        if weights is not None and getattr(self.metric, "sparse_y_pred", False):
            # Keras's IoU wants a weight for each entry.
            weights = tf.broadcast_to(aligned(weights, flat[1].shape.rank), tf.shape(flat[1]))
        self.metric.update_state(*flat, weights)

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        given = self.metric if self._given is None else self._given
        metric = given if isinstance(given, str) else keras.metrics.serialize(given)
        return {"metric": metric, "name": self.name, "ignore_class": self.ignore_class}


def _instance(name: str, identifier: Any, get: Any) -> Any:
    if not (isinstance(identifier, str | dict) or callable(identifier)):
        raise TypeError(
            f"`{name}` must be a Keras {name}, its name or a function. Received: {identifier!r}"
        )
    return get(identifier)


def _name_of(function: Any) -> str | None:
    """A name that can open a name scope: not `<lambda>`, and with no leading underscore."""
    return re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII).lstrip("_") or None


def _check_class_weight(given: Any) -> dict[int, float]:
    """Check `class_weight`. Its keys may be strings, as they are in a saved config."""
    if not isinstance(given, Mapping) or not all(re.fullmatch(r"-?\d+", str(x)) for x in given):
        raise TypeError(
            f"`class_weight` must be a dict from integer classes to weights. Received: {given!r}"
        )
    return {
        int(key): checks.magnitude(f"class_weight[{key}]", x, allow_zero=True)
        for key, x in given.items()
    }


def _weigh_classes(table: dict[int, float], y_true: tf.Tensor, weights: Any, dtype: str) -> Any:
    """`weights` times those of the labels, which are classes or one-hot."""
    if y_true.shape.rank > 2 or (y_true.shape.rank == 2 and y_true.shape[1] is None):
        raise ValueError(
            "With `class_weight`, `y_true` must hold one class or one-hot vector for each step. "
            f"Received: steps of shape {y_true.shape[1:]}"
        )
    if y_true.shape.rank == 2 and y_true.shape[1] > 1:
        labels = tf.argmax(y_true, 1)
    else:
        labels = tf.round(y_true) if y_true.dtype.is_floating else y_true
        labels = tf.cast(tf.reshape(labels, [-1]), tf.int64)
    classes = tf.constant(sorted(table), tf.int64)
    place = tf.minimum(tf.searchsorted(classes, labels), len(table) - 1)
    found = tf.gather(tf.constant([table[key] for key in sorted(table)], dtype), place)
    found = tf.where(tf.equal(tf.gather(classes, place), labels), found, tf.ones_like(found))
    if weights is None:
        return found
    return tf.cast(weights, dtype) * tf.reshape(found, [-1] + [1] * (weights.shape.rank - 1))


def _accuracy(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    if y_pred.shape.rank == 1 or y_pred.shape[-1] == 1:
        return keras.metrics.binary_accuracy(y_true, y_pred)
    if y_true.shape.rank < y_pred.shape.rank or y_true.shape[-1] == 1:
        return keras.metrics.sparse_categorical_accuracy(y_true, y_pred)
    return keras.metrics.categorical_accuracy(y_true, y_pred)


def _flatten(
    y_true: Any, y_pred: Any, sample_weight: Any, alone: bool, ignore_class: int | None = None
) -> tuple[Any, ...]:
    """The labels, predictions and weights of the real steps, each as one batch, and a mask.

    The last result is None except under XLA when each step is scored `alone`. Then stand-in steps
    follow the real ones, and the last result says which are real.
    """
    y_true, y_pred = _tensor("y_true", y_true), _tensor("y_pred", y_pred)
    y_true, mask = checks.same_steps("y_true", y_true, y_pred, "`y_pred`"), mask_of(y_pred)
    if ignore_class is not None:
        mask = _without_class(mask, y_true, ignore_class)
    steps = Steps(y_pred, mask, keep_shapes=mask is not None)
    y_true = steps.select(y_true).flat_values
    if sample_weight is not None:
        sample_weight = _step_weights(_tensor("sample_weight", sample_weight), y_pred, steps)
    y_pred, real = steps.rows.flat_values, real_slots(steps.rows) if steps.spare else None
    # Keras can't lay a weight for each step over steps of several axes.
    if real is not None and alone and y_pred.shape.rank <= 2:
        y_true, y_pred = (with_stand_ins(x, real) for x in (y_true, y_pred))
    elif real is not None:
        y_true, y_pred = (cut_to_real(x, real) for x in (y_true, y_pred))
        sample_weight, real = (
            None if sample_weight is None else cut_to_real(sample_weight, real),
            None,
        )
    if y_pred.shape.rank == 1:  # a loss would take a vector for one sample
        y_pred = y_pred[:, None]
    if y_true.shape.rank == 1 and y_pred.shape[1:] == [1]:
        y_true = y_true[:, None]
    return y_true, y_pred, sample_weight, real


@on_host
def _without_class(mask: Any, y_true: Any, ignored: int) -> Any:
    """`mask`, or a new one, less the steps whose label is `ignored`."""
    ragged = isinstance(y_true, tf.RaggedTensor)
    labels = y_true.flat_values if ragged else y_true
    step = labels.shape[1 if ragged else 2 :]
    if step.as_list() not in ([], [1]):
        raise ValueError(
            "With `ignore_class`, `y_true` must hold one class for each step. "
            f"Received: steps of shape {step}"
        )
    kept = tf.not_equal(tf.cast(labels[..., 0] if step.rank else labels, tf.float64), ignored)
    if mask is not None:
        mask = checks.same_steps("mask", mask, y_true, "`y_true`")
        kept &= tf.cast(getattr(mask, "flat_values", mask), tf.bool)
    return y_true.with_flat_values(kept) if ragged else kept


def _step_weights(weights: Any, y_pred: Any, steps: Steps) -> tf.Tensor:
    if weights.shape.rank == 0:
        return tf.fill(tf.shape(steps.rows.flat_values)[:1], weights)
    if weights.shape.rank > 1:
        return steps.select(
            checks.same_steps("sample_weight", weights, y_pred, "`y_pred`")
        ).flat_values
    if fit_has_class_weight():
        raise ValueError(
            "The `class_weight` of `fit` must be None with a loss over steps, since it would weigh "
            "whole rows; pass it to `PerStepLoss` instead. Received: a `class_weight` in the "
            "call of `fit`, `train_on_batch` or `evaluate`"
        )
    message = "`sample_weight` must have a weight for each row. Received: {} for {} rows"
    weights = checks.same_sizes(weights, tf.size(weights), steps.row_count, message)
    splits = [on_host(tf.cast)(x, tf.int32) for x in steps.rows.nested_row_splits]
    counts = [*(tf.size(x) - 1 for x in splits[1:]), tf.shape(steps.rows.flat_values)[0]]
    for level, count in zip(splits, counts, strict=True):
        weights = spread(weights, row_of(level, count))
    return weights


def _tensor(name: str, x: Any) -> Any:
    return x if isinstance(x, tf.RaggedTensor) else checks.dense(name, x)
