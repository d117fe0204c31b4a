"""Keras losses and metrics over the steps of ragged labels and predictions."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._core.indexing import aligned, on_host, take
from tfops._core.room import (
    cut_to_real,
    is_compiled_whole,
    opened,
    own_work,
    real_slots,
    vouched,
    where_real,
    zeroed,
)
from tfops._core.rows import row_of
from tfops._keras import stored
from tfops._keras.base import check_backend, register
from tfops._keras.lost_masks import check_predictions
from tfops._keras.private import (
    arguments_of,
    count_batch,
    fit_has_class_weight,
    keeping_losses,
    mask_of,
    means_in_model,
    pass_direction,
    with_logits,
    with_mask,
)
from tfops._keras.steps import Steps
from tfops._keras.stepwise import is_from_keras, scores_steps_alone

_OF_CLASSES = re.compile(
    r"^sparse|^binary_?accuracy|iou$|^auc$|precision|recall|sensitivity|(posi|nega)tives$"
)


@register
class PerStepLoss(stored.Stored, keras.Loss):
    """A Keras loss in which every real step is one sample.

    The loss that `fit` and `evaluate` report is the mean over all steps too, for any batch size.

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
        means = None
        if type(self).__call__ is PerStepLoss.__call__:  # a subclass may give another number
            means = means_in_model(self, _refuse_class_weight)
        reduces = self.reduction not in (None, "none")
        alone = reduces and scores_steps_alone(self.loss)
        ignored, given = _ignored_class(self.loss), y_pred
        if tf.is_tensor(y_pred):
            y_pred._tfops_ignored = ignored  # Keras gives the metrics the same tensor next
        _check_mask(self, y_pred, sample_weight, ignored)
        y_pred = with_logits(lambda x: _tensor("y_pred", x), y_pred)
        y_true, y_pred, weights, real = _flatten(y_true, y_pred, sample_weight, alone)
        # Keras's own cast would lose the logits.
        y_pred = with_logits(lambda x: tf.cast(x, self.dtype), y_pred)
        if real is not None:  # Keras's mean then counts the real steps alone
            y_pred = with_mask(y_pred, real)
        if self.class_weight:
            weights = _weigh_classes(self.class_weight, y_true, weights, self.dtype)
        flat = (y_true, y_pred, weights)
        loss = self.loss(*flat) if isinstance(self.loss, keras.Loss) else super().__call__(*flat)
        if not reduces:
            return loss
        # For no samples Keras returns an empty vector, which `fit` can't use.
        loss = tf.reduce_sum(loss)
        if means is not None and self.reduction != "sum":
            rows = given.nrows() if isinstance(given, tf.RaggedTensor) else tf.shape(given)[0]
            steps = self._divisor(y_true, weights, real)
            share = tf.cast(_share_of_replica(steps), loss.dtype)
            count_batch(means, loss, loss * share, steps, rows)
            return loss * share
        return loss

    def _divisor(self, y_true: tf.Tensor, weights: Any, real: Any) -> tf.Tensor:
        """What the loss of a batch was divided by, up to a constant."""
        counts = tf.ones(tf.shape(y_true)[:1]) if real is None else tf.cast(real, tf.float32)
        factors = []
        if (ignored := _ignored_class(self.loss)) is not None:
            factors.append(tf.not_equal(tf.cast(y_true, tf.float64), ignored))
        if weights is not None and self.reduction == "mean_with_sample_weight":
            factors.append(weights)
        for x in factors:
            counts *= tf.reduce_mean(tf.cast(x, tf.float32), list(range(1, x.shape.rank)))
        return tf.reduce_sum(counts)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self.loss(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        weights = {str(key): x for key, x in (self.class_weight or {}).items()} or None
        loss = keras.losses.serialize(self.loss)
        return {"loss": loss, "name": self.name, "class_weight": weights, stored.KEY: self._format}


@register
class PerStepMetric(stored.Stored, keras.Metric):
    """A Keras metric in which every real step is one sample.

    Args:
        metric: A metric, its name, or a function. As in `compile`, `"accuracy"` picks the binary,
            sparse or categorical kind by the shapes.
        name: Defaults to that of `metric`.
        ignore_class: Steps with this label don't count. By default it is that of the model's
            `PerStepLoss`. A metric of classes, such as accuracy, also skips negative labels.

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
        self._of_classes = isinstance(given, str) or _is_of_classes(given)
        self._given = None if given is inner else given

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        ignored = self.ignore_class
        if ignored is None and _has_classes(y_true := _tensor("y_true", y_true)):
            ignored = getattr(y_pred, "_tfops_ignored", None)
        _check_mask(self, y_pred, sample_weight, ignored)
        y_pred = with_logits(lambda x: _tensor("y_pred", x), y_pred)
        *flat, weights, real = _flatten(
            y_true, y_pred, sample_weight, self._scores_steps_alone, ignored, self._of_classes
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
        return {
            "metric": metric,
            "name": self.name,
            "ignore_class": self.ignore_class,
            stored.KEY: self._format,
        }


def _share_of_replica(steps: tf.Tensor) -> Any:
    """This replica's steps over the replicas' average, since Keras would weigh them all alike."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1 or is_compiled_whole():
        return 1
    with keeping_losses(arguments_of("compute_loss")["self"]):
        return tf.math.divide_no_nan(steps, replica.all_reduce("MEAN", tf.stop_gradient(steps)))


def _instance(name: str, identifier: Any, get: Any) -> Any:
    if not (isinstance(identifier, str | dict) or callable(identifier)):
        raise TypeError(
            f"`{name}` must be a Keras {name}, its name or a function. Received: {identifier!r}"
        )
    return get(identifier)


def _name_of(function: Any) -> str | None:
    """A name that can open a name scope: not `<lambda>`, and with no leading underscore."""
    return re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII).lstrip("_") or None


def _ignored_class(loss: Any) -> int | None:
    return loss.get_config().get("ignore_class") if is_from_keras(type(loss)) else None


def _is_of_classes(metric: Any) -> bool:
    """Whether `metric` is one of Keras's whose labels can't be negative."""
    name = getattr(metric, "__name__", type(metric).__name__).lower()
    return is_from_keras(metric) and bool(_OF_CLASSES.search(name))


def _refuse_class_weight() -> None:
    if fit_has_class_weight():
        raise ValueError(
            "The `class_weight` of `fit` must be None with a loss over steps, since it would weigh "
            "whole rows; pass it to `PerStepLoss` instead. Received: a `class_weight` in the "
            "call of `fit`, `train_on_batch` or `evaluate`"
        )


def _check_mask(owner: Any, y_pred: Any, weights: Any, ignored: int | None) -> None:
    """Refuse predictions that have lost their mask, unless labels or weights mark the padding."""
    if ignored is None and len(getattr(weights, "shape", ())) < 2 and isinstance(y_pred, tf.Tensor):
        check_predictions(owner, y_pred)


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


@own_work()
def _flatten(
    y_true: Any,
    y_pred: Any,
    sample_weight: Any,
    alone: bool,
    ignore_class: int | None = None,
    skip_negative: bool = False,
) -> tuple[Any, ...]:
    """The labels, predictions and weights of the real steps, each as one batch, and a mask.

    The last result is None except under XLA when each step is scored `alone`. Then stand-in steps
    follow the real ones, and the last result says which are real.
    """
    y_true = checks.same_steps("y_true", _tensor("y_true", y_true), y_pred, "`y_pred`")
    mask, skip_negative = mask_of(y_pred), skip_negative and _has_classes(y_true)
    if ignore_class is not None or skip_negative:
        mask = _without_class(mask, y_true, ignore_class, skip_negative)
    steps = Steps(y_pred, mask, allow_room=mask is not None)
    y_true = steps.select(y_true).flat_values
    if sample_weight is not None:
        sample_weight = _step_weights(_tensor("sample_weight", sample_weight), y_pred, steps)
    real = real_slots(steps.rows) if steps.room else None
    # Keras can't lay a weight for each step over steps of several axes.
    stand_ins = alone and steps.rows.flat_values.shape.rank <= 2

    def for_scorer(x: tf.Tensor) -> tf.Tensor:
        if real is None:
            return x
        return vouched(x, real) if stand_ins else cut_to_real(zeroed(x, real), real)

    def predictions(x: Any) -> tf.Tensor:
        x = for_scorer((steps.rows if x is steps.inputs else steps.select(x)).flat_values)
        return x[:, None] if x.shape.rank == 1 else x  # a loss would take a vector for one sample

    y_true, y_pred = for_scorer(y_true), with_logits(predictions, y_pred)
    if sample_weight is not None and real is not None:
        sample_weight = zeroed(sample_weight, real) if stand_ins else for_scorer(sample_weight)
    if y_true.shape.rank == 1 and y_pred.shape[1:] == [1]:
        y_true = y_true[:, None]
    return y_true, y_pred, sample_weight, real if stand_ins else None


def _step_shape(y: Any) -> tf.TensorShape:
    return y.flat_values.shape[1:] if isinstance(y, tf.RaggedTensor) else y.shape[2:]


def _has_classes(y_true: Any) -> bool:
    """Whether there is one number for each step."""
    return y_true.dtype != tf.string and _step_shape(y_true).as_list() in ([], [1])


@on_host
def _without_class(mask: Any, y_true: Any, ignored: int | None, skip_negative: bool) -> Any:
    """`mask`, or a new one, less the steps whose label is `ignored`, or perhaps negative."""
    if not _has_classes(y_true):
        raise ValueError(
            "With `ignore_class`, `y_true` must hold one class for each step. "
            f"Received: steps of shape {_step_shape(y_true)}"
        )
    labels = tf.cast(getattr(y_true, "flat_values", y_true), tf.float64)
    labels = labels[..., 0] if _step_shape(y_true).rank else labels
    kept = tf.ones_like(labels, tf.bool) if ignored is None else tf.not_equal(labels, ignored)
    kept = kept & ~(labels < 0) if skip_negative else kept
    if mask is not None:
        mask = checks.same_steps("mask", mask, y_true, "`y_true`")
        kept &= tf.cast(getattr(mask, "flat_values", mask), tf.bool)
    return y_true.with_flat_values(kept) if isinstance(y_true, tf.RaggedTensor) else kept


def _step_weights(weights: Any, y_pred: Any, steps: Steps) -> tf.Tensor:
    slots = tf.shape(opened(steps.rows).flat_values)[0]
    if weights.shape.rank == 0:
        return tf.fill([slots], weights)
    if weights.shape.rank > 1:
        return steps.select(
            checks.same_steps("sample_weight", weights, y_pred, "`y_pred`")
        ).flat_values
    _refuse_class_weight()
    message = "`sample_weight` must have a weight for each row. Received: {} for {} rows"
    weights = checks.same_sizes(weights, tf.size(weights), steps.row_count, message)
    splits = [on_host(tf.cast)(x, tf.int32) for x in steps.rows.nested_row_splits]
    counts = [*(tf.size(x) - 1 for x in splits[1:]), slots]
    for level, count in zip(splits, counts, strict=True):
        weights = take(weights, row_of(level, count))
    return weights


def _tensor(name: str, x: Any) -> Any:
    return x if isinstance(x, tf.RaggedTensor) else checks.dense(name, x)
