"""Keras losses and metrics over the steps of ragged labels and predictions."""

from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks
from tfops._keras.base import check_backend, register
from tfops._keras.quirks.masks import mask_of
from tfops._keras.steps import Steps, same_steps


@register
class PerStepLoss(keras.Loss):
    """A Keras loss in which every real step is one sample.

    Args:
        loss: A loss, its name, or a function. Its reduction applies to the steps of all rows.
        name: Defaults to that of `loss`.

    Shapes:
        Labels `[rows, (steps), ...]` and predictions `[rows, (steps), outputs]`, both ragged, or
        both padded with a mask on the predictions. A sample weight is per row or per step.

    >>> labels = tf.ragged.constant([[1.0, 2.0], [], [3.0]])
    >>> predictions = tf.ragged.constant([[[1.0], [2.0]], [], [[6.0]]], ragged_rank=1)
    >>> float(tfops.PerStepLoss("mse")(labels, predictions))
    3.0
    """

    def __init__(self, loss: Any, name: str | None = None) -> None:
        check_backend(self)
        self.loss = _instance("loss", loss, keras.losses.get)
        if isinstance(self.loss, keras.Loss):
            super().__init__(name or self.loss.name, self.loss.reduction, self.loss.dtype)
        else:
            super().__init__(name or getattr(self.loss, "__name__", None))

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        flat = _flatten(y_true, y_pred, sample_weight)
        loss = self.loss(*flat) if isinstance(self.loss, keras.Loss) else super().__call__(*flat)
        # For no samples Keras returns an empty vector, which `fit` can't use.
        return loss if self.reduction in (None, "none") else tf.reduce_sum(loss)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self.loss(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.losses.serialize(self.loss), "name": self.name}


@register
class PerStepMetric(keras.Metric):
    """A Keras metric in which every real step is one sample.

    Args:
        metric: A metric, its name, or a function. As in `compile`, `"accuracy"` picks the binary,
            sparse or categorical kind by the shapes.
        name: Defaults to that of `metric`.

    Shapes:
        As for `PerStepLoss`.

    >>> labels = tf.ragged.constant([[0, 1], [1]])
    >>> predictions = tf.RaggedTensor.from_row_lengths([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]], [2, 1])
    >>> round(float(tfops.PerStepMetric("accuracy")(labels, predictions)), 3)
    0.667
    """

    def __init__(self, metric: Any, name: str | None = None) -> None:
        check_backend(self)
        if isinstance(metric, str) and metric.lower() in ("accuracy", "acc"):
            given, inner = metric, keras.metrics.MeanMetricWrapper(_accuracy, name=metric)
        else:
            given = inner = _instance("metric", metric, keras.metrics.get)
            if not isinstance(inner, keras.Metric):
                inner = keras.metrics.MeanMetricWrapper(
                    inner, name=getattr(inner, "__name__", None)
                )
        super().__init__(name=name or (metric if isinstance(metric, str) else inner.name))
        self.metric = inner
        self._config = given if isinstance(given, str) else keras.metrics.serialize(given)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        self.metric.update_state(*_flatten(y_true, y_pred, sample_weight))

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": self._config, "name": self.name}


def _instance(name: str, identifier: Any, get: Any) -> Any:
    if not (isinstance(identifier, str | dict) or callable(identifier)):
        raise TypeError(
            f"`{name}` must be a Keras {name}, its name or a function. Received: {identifier!r}"
        )
    return get(identifier)


def _accuracy(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    if y_pred.shape.rank == 1 or y_pred.shape[-1] == 1:
        return keras.metrics.binary_accuracy(y_true, y_pred)
    if y_true.shape.rank < y_pred.shape.rank or y_true.shape[-1] == 1:
        return keras.metrics.sparse_categorical_accuracy(y_true, y_pred)
    return keras.metrics.categorical_accuracy(y_true, y_pred)


def _flatten(y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """The labels, predictions and weights of the real steps, each as one batch."""
    y_true, y_pred = _tensor("y_true", y_true), _tensor("y_pred", y_pred)
    steps = Steps(y_pred, mask_of(y_pred))
    y_true = steps.select(same_steps("y_true", y_true, y_pred, "`y_pred`")).flat_values
    if sample_weight is not None:
        sample_weight = _step_weights(_tensor("sample_weight", sample_weight), y_pred, steps)
    y_pred = steps.rows.flat_values
    if y_pred.shape.rank == 1:  # a loss would take a vector for one sample
        y_pred = y_pred[:, None]
    if y_true.shape.rank == 1 and y_pred.shape[1:] == [1]:
        y_true = y_true[:, None]
    return y_true, y_pred, sample_weight


def _step_weights(weights: Any, y_pred: Any, steps: Steps) -> tf.Tensor:
    if weights.shape.rank == 0:
        return weights
    if weights.shape.rank > 1:
        return steps.select(same_steps("sample_weight", weights, y_pred, "`y_pred`")).flat_values
    count, rows = tf.size(weights), steps.rows.nrows(tf.int32)
    message = "`sample_weight` must have a weight for each row. Received: {} for {} rows"
    weights = checks.require(weights, tf.equal(count, rows), message, count, rows)
    for row_ids in steps.rows.nested_value_rowids():
        weights = tf.gather(weights, row_ids)
    return weights


def _tensor(name: str, x: Any) -> Any:
    return x if isinstance(x, tf.RaggedTensor) else checks.dense(name, x)
