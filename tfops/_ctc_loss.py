"""The CTC loss for Keras, over ragged or masked logits."""

from typing import Any

import keras
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import on_host, widened
from tfops._core.room import closed, opened, own_work
from tfops._keras import stored
from tfops._keras.base import check_backend, register
from tfops._keras.lost_masks import check_predictions
from tfops._keras.private import fit_has_class_weight, logits_of, mask_of
from tfops._keras.steps import Steps
from tfops.raw._ctc import ctc_loss


@register
class CTCLoss(keras.Loss):
    """Connectionist temporal classification: each row's negative log-likelihood of its labels.

    It is for labels that aren't aligned with the frames, as in speech or handwriting. A row may
    have no labels. It must have a frame for each label, and one more between equal labels.

    Args:
        blank_index: The class that stands for no label. Negative counts from the last.
        reduction, name, dtype: As for any Keras loss. Each row is one sample, and a sample weight
            is per row.

    Shapes:
        Integer labels `[rows, labels]`, ragged or else padded with -1 or the blank. Logits
        `[rows, frames, classes]`, ragged or masked, with no softmax.

    >>> logits = tf.RaggedTensor.from_row_lengths(tf.zeros([3, 2]), [2, 1])
    >>> loss = tfops.CTCLoss(reduction=None)(tf.ragged.constant([[0], []]), logits)
    >>> tf.exp(-loss).numpy().round(2)  # "0 0", "0 _" and "_ 0"; and "_"
    array([0.75, 0.5 ], dtype=float32)
    """

    _format = stored.FORMAT  # no older file holds this loss

    def __init__(
        self,
        blank_index: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = "ctc_loss",
        dtype: Any = None,
    ) -> None:
        check_backend(self)
        super().__init__(name, reduction, dtype)
        self.blank_index = checks.integer("blank_index", blank_index, -(2**31), 2**31 - 1)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if sample_weight is not None and fit_has_class_weight():
            raise ValueError(
                "The `class_weight` of `fit` must be None with `CTCLoss`, since a row has no "
                "single class; give each row a sample weight instead. Received: a `class_weight`"
            )
        losses = self.call(y_true, y_pred)
        reduce = _Reduction(self.name, self.reduction, self.dtype)
        loss = reduce(losses, losses, _row_weights(sample_weight, losses))
        # For no samples Keras returns an empty vector, which `fit` can't use.
        return loss if self.reduction in (None, "none") else tf.reduce_sum(loss)

    @own_work()
    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        """The loss of each row."""
        steps = Steps(self._logits(y_pred), mask_of(y_pred), allow_room=True)
        classes = steps.rows.shape[-1]
        blank = checks.integer("blank_index", self.blank_index, -classes, classes - 1) % classes
        with mode.with_room(steps.room):
            labels = _labels(y_true, blank, steps.room)
            values = opened(steps.rows).values
            values = tf.cast(values, tf.float64) if self.dtype == "float64" else widened(values)
            return ctc_loss(labels, closed(steps.rows.with_values(values)), blank)

    def _logits(self, y_pred: Any) -> Any:
        if logits_of(y_pred) is not None:
            raise ValueError(
                "`y_pred` must be logits, so leave out the last layer's activation. "
                "Received: the output of a softmax or a sigmoid"
            )
        ragged = isinstance(y_pred, tf.RaggedTensor)
        logits = checks.floats("y_pred", y_pred if ragged else checks.dense("y_pred", y_pred))
        if logits.shape.rank != 3 or not logits.shape[2] or (ragged and logits.ragged_rank > 1):
            raise ValueError(
                "`y_pred` must have shape [rows, frames, classes], with a fixed number of classes; "
                "`tf.ragged.constant` needs `ragged_rank=1` for that. "
                f"Received: shape {logits.shape}"
            )
        if isinstance(y_pred, tf.Tensor):
            check_predictions(self, y_pred)
        return logits

    def get_config(self) -> dict[str, Any]:
        own = {"blank_index": self.blank_index, "dtype": self.dtype}
        return super().get_config() | own


class _Reduction(keras.Loss):
    """Keras's weighting and reduction, for losses that are already worked out."""

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return y_pred


def _row_weights(weights: Any, losses: tf.Tensor) -> tf.Tensor | None:
    if weights is None or not (weights := checks.dense("sample_weight", weights)).shape.rank:
        return weights
    rule = "`sample_weight` must have one weight for each row. Received: "
    if weights.shape[1:].as_list() not in ([], [1]):
        raise ValueError(f"{rule}shape {weights.shape}")
    weights = tf.reshape(weights, [-1])
    return checks.same_sizes(weights, tf.size(weights), tf.size(losses), rule + "{} for {} rows")


@on_host
def _labels(y_true: Any, blank: int, room: bool) -> tf.RaggedTensor:
    """The labels as ragged rows of int64."""
    ragged = isinstance(y_true, tf.RaggedTensor)
    labels = y_true if ragged else checks.dense("y_true", y_true)
    if labels.shape.rank != 2 or not (labels.dtype.is_integer or labels.dtype.is_floating):
        raise ValueError(
            "`y_true` must hold the number of a class for each label, in the shape [rows, labels]. "
            f"Received: {labels.dtype.name} of shape {labels.shape}"
        )
    if ragged:
        return closed(labels.with_values(_whole(opened(labels).values)))
    labels = _whole(labels)
    if (mask := mask_of(y_true)) is not None:
        if not mask.shape.is_compatible_with(labels.shape):
            raise ValueError(
                f"The mask of `y_true` must have the labels' shape, {labels.shape}; pad them with "
                f"-1, and leave the mask out. Received: a mask of shape {mask.shape}"
            )
        labels = tf.where(tf.cast(mask, tf.bool), labels, tf.constant(-1, tf.int64))
    # A blank between two labels is no padding, so it stays, for the check to find.
    known = tf.cast(tf.not_equal(labels, -1) & tf.not_equal(labels, blank), tf.int32)
    inside = (tf.cumsum(known, 1) > 0) & (tf.cumsum(known, 1, reverse=True) > 0)
    return Steps(labels, inside & tf.not_equal(labels, -1), allow_room=room).rows


def _whole(labels: tf.Tensor) -> tf.Tensor:
    """The labels as int64. Keras makes floats of some, and no labels at all are floats too."""
    whole = tf.cast(labels, tf.int64)
    if not labels.dtype.is_floating:
        return whole
    others = tf.reduce_sum(tf.cast(tf.not_equal(tf.round(labels), labels), tf.int32))
    message = "The labels in `y_true` must be whole numbers. Received: {} that aren't"
    return checks.require(whole, tf.equal(others, 0), message, others)
