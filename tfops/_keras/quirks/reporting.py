"""Making the loss that `fit` and `evaluate` report a mean over steps.

Keras averages the losses of the batches by their numbers of rows, and gives a loss no way to ask
for other weights. So the loss finds the model's trackers in the call that is in progress, and
corrects what they report. The gradients and the trackers' own variables stay as they are.
"""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfops._keras.quirks.callers import arguments_of

Means = tuple[keras.metrics.Mean, keras.metrics.Mean]  # of one output's loss: by steps, and by rows

_MEANS: weakref.WeakKeyDictionary[keras.Metric, dict[Any, Means]] = weakref.WeakKeyDictionary()


def means_in_model(loss: keras.Loss, at_start: Callable[[], None]) -> Means | None:
    """The means of `loss`, if a model's step is calling it as the loss of an output.

    From now on `at_start` is called whenever the model resets its metrics, as before each epoch.
    """
    model, given = arguments_of("compute_loss").get("self"), arguments_of("call")
    if model is None or given.get("loss_fn") is not loss:
        return None
    tracker, key = model._loss_tracker, (given["path"], id(loss))
    if key not in _MEANS.get(tracker, {}):
        with tf.init_scope(), tf.variable_creator_scope(_unlifted):
            means = (keras.metrics.Mean(name="by_steps"), keras.metrics.Mean(name="by_rows"))
        if _MEANS.setdefault(tracker, {}).setdefault(key, means) is means:  # replicas come in turn
            weight = 1 if given["loss_weight"] is None else given["loss_weight"]
            _correct(tracker, means, weight, given.get("metric"), at_start)
    # A `train_step` of the user's own weighs the batches as it likes.
    return _MEANS[tracker][key] if arguments_of("train_step", "test_step") else None


def _unlifted(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """A `tf.function` that sees a variable being made traces again, and can't survive an error."""
    return create(**{**options, "experimental_enable_variable_lifting": False})


def count_batch(means: Means, loss: tf.Tensor, steps: tf.Tensor, rows: tf.Tensor) -> None:
    loss = tf.stop_gradient(loss) * tf.distribute.get_strategy().num_replicas_in_sync
    for mean, count in zip(means, (steps, rows), strict=True):
        mean.update_state(loss, tf.cast(count, mean.dtype))


def _correct(
    tracker: keras.Metric, means: Means, weight: Any, own: Any, at_start: Callable[[], None]
) -> None:
    """`tracker` has the total loss. With several outputs, `own` has that of this one."""
    by_steps, by_rows = means
    result, reset = tracker.result, tracker.reset_state

    def reset_all() -> None:
        at_start()
        for reset_one in (reset, by_steps.reset_state, by_rows.reset_state):
            reset_one()

    tracker.result = lambda: result() + weight * (by_steps.result() - by_rows.result())
    tracker.reset_state = reset_all
    if own is not None:
        plain = own.result
        own.result = lambda: tf.where(by_rows.count > 0, by_steps.result(), plain())
