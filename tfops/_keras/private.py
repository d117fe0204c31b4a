"""Every reliance on how Keras behaves beyond its documentation.

Each piece gives its reason, and `tests/_keras/test_private.py` fails if Keras stops behaving so.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from tfops._keras.shapes import comes_later
from tfops._keras.sublayers import is_graph, is_plain_graph, walk
from tfops._keras.wrapper import unwrapped

T = TypeVar("T")


def mask_of(x: Any) -> Any:
    """Keras keeps a mask on the tensor, and has no public way to read or set it."""
    return getattr(x, "_keras_mask", None)


def with_mask(x: Any, mask: Any) -> Any:
    """Give the fresh tensor `x` a mask."""
    x._keras_mask = mask
    return x


def masks_of(inputs: Any, masks: Any) -> list[Any]:
    """The mask of each of a layer's inputs, from the `masks` passed to its `call`.

    A Functional model replays the masks that it was built with. Where a layer has a mask only for
    real tensors, that is `[None, None]`, which hides the one on the tensor.
    """
    inputs = keras.tree.flatten(inputs)
    if masks is None:
        return [None] * len(inputs)
    given = (keras.tree.flatten(masks) + [None] * len(inputs))[: len(inputs)]
    return [
        mask_of(x) if mask is None and not comes_later(x) else mask
        for x, mask in zip(inputs, given, strict=True)
    ]


def mask_keywords(signature: inspect.Signature) -> dict[str, str]:
    """For each parameter of a `call`, the parameter that takes its mask, if it has one.

    Keras itself fills in `mask` only when there is one tensor argument, so an LSTM that is given an
    `initial_state` gets none.
    """
    names = list(signature.parameters)
    keywords = {name: f"{name}_mask" for name in names if f"{name}_mask" in names}
    return {names[0]: "mask", **keywords} if "mask" in names else keywords


# A softmax or a sigmoid leaves its input on its result, where a cross-entropy looks for it.
#
# Without that, the loss clips the probabilities, and a step that is very wrong gets no gradient.


def logits_of(x: Any) -> Any:
    """The logits of `x`, in its own form, or None."""
    logits = getattr(x, "_keras_logits", None)
    if logits is None and isinstance(x, tf.RaggedTensor):
        flat = logits_of(x.flat_values)
        return None if flat is None else x.with_flat_values(flat)
    return logits


def set_logits(y: Any, logits: Any) -> None:
    getattr(y, "flat_values", y)._keras_logits = getattr(logits, "flat_values", logits)


def with_logits(move: Callable[[Any], Any], x: Any) -> Any:
    """`move(x)`, for a function that only moves or casts values. The logits move with them."""
    y, logits = move(x), logits_of(x)
    if logits is not None and y is not x:
        set_logits(y, move(logits))
    return y


# The graphs that Keras records: of a model, and of a symbolic tensor that has no model yet.
#
# `keras.utils.get_source_inputs` follows every path, so its time doubles with each residual block.


def upstream(
    tensors: Iterable[keras.KerasTensor], stop: Callable[[keras.Operation], bool]
) -> tuple[list[keras.KerasTensor], list[keras.Operation]]:
    """`tensors` and those that they were computed from, and the operations that made them.

    The search doesn't go past an operation for which `stop` is true.
    """
    found, operations = list(tensors), {}
    for x in found:
        operation, call, _ = getattr(x, "_keras_history", None) or (None, 0, 0)
        if operation is not None and (id(operation), call) not in operations:
            operations[id(operation), call] = operation
            found += [] if stop(operation) else operation._inbound_nodes[call].input_tensors
    return found, list(operations.values())


class Call(NamedTuple):
    """One use of an operation in a model. Its tensors are symbolic."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]

    def filled(self, value_of: Callable[[keras.KerasTensor], Any]) -> Any:
        """The `args` and `kwargs`, with a value in place of each tensor."""
        return keras.tree.map_structure(
            lambda x: value_of(x) if isinstance(x, keras.KerasTensor) else x,
            (self.args, self.kwargs),
        )


def call_that_gave(x: keras.KerasTensor) -> Call:
    """For an input, that is a call with no arguments."""
    operation, index, _ = x._keras_history
    node = operation._inbound_nodes[index]
    return Call(
        operation, node.arguments.args, node.arguments.kwargs, node.input_tensors, node.outputs
    )


def functional(model: keras.Model) -> keras.Model:
    """The Functional model that a Sequential one runs, or else `model` itself."""
    return model._functional if isinstance(model, keras.Sequential) else model


def calls_of(model: keras.Model) -> list[Call]:
    """The calls that a Functional or Sequential model makes, in order."""
    depths = functional(model)._nodes_by_depth
    return [
        Call(x.operation, x.arguments.args, x.arguments.kwargs, x.input_tensors, x.outputs)
        for depth in sorted(depths, reverse=True)
        for x in depths[depth]
        if not x.is_input
    ]


def replay(
    model: keras.Model,
    values: Sequence[T],
    step: Callable[[Call, Callable[[keras.KerasTensor], T]], Sequence[T]],
    enter: Callable[[T, keras.KerasTensor], T] = lambda value, _: value,
) -> list[T]:
    """Carry a value for each input through the graph of `model`, and of the models inside it.

    `step(call, value_of)` gives the values of a call's outputs. `enter` adapts a value to an input.
    """
    known = {id(x): enter(value, x) for x, value in zip(model.inputs, values, strict=True)}
    for call in calls_of(model):
        inner, given = call.operation, keras.tree.flatten(call.args)
        bare = all(x is None for x in keras.tree.flatten(call.kwargs))
        if bare and is_plain_graph(inner) and in_order(inner, call.args):
            results: Sequence[T] = replay(inner, [known[id(x)] for x in given], step, enter)
        else:
            results = step(call, lambda x: known[id(x)])
        known.update(zip(map(id, call.outputs), results, strict=False))
    return [known[id(y)] for y in model.outputs]


def in_order(model: keras.Model, args: Sequence[Any]) -> bool:
    """Whether the positional `args` of a call flatten to one tensor for each of `model.inputs`."""
    if len(args) != 1 or len(keras.tree.flatten(args)) != len(model.inputs):
        return False
    by_name = not isinstance(model, keras.Sequential) and isinstance(model.input, dict)
    return isinstance(args[0], dict) == by_name


def outermost(layer: keras.Layer) -> keras.Layer:
    """The layer or model whose call has led to that of `layer`. Ask before that one begins."""
    found = layer._get_call_context().entry_layer
    layer._maybe_reset_call_context()  # asking starts a context if there is none
    return found


def only_finds_shapes() -> bool:
    """Whether Keras is tracing a `call` to build its layer. It swallows any error of that trace."""
    if tf.executing_eagerly():
        return False
    return getattr(tf.compat.v1.get_default_graph(), "name", "").startswith("scratch_graph")


# Keras routes shapes, masks and `training` by the signatures of `call` and `build`.
#
# A wrapper with `*args` would get none of them, so it shows Keras the wrapped layer's signatures.
# Keras reads that of `call` in `Layer.__init__`, and makes `build` a function of the instance.


def takes_training(layer: keras.Layer) -> bool:
    return "training" in inspect.signature(layer.call).parameters


def take_signatures(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """Give `wrapper` the signatures of `layer`, plus `training`. Call it before `__init__`."""
    signature = inspect.signature(layer.call)
    if not takes_training(layer):
        training = inspect.Parameter("training", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), training], key=lambda p: p.kind)
        signature = signature.replace(parameters=parameters)
    call: Any = functools.partial(type(wrapper).call, wrapper)
    call.__signature__ = signature
    object.__setattr__(wrapper, "call", call)
    build: Any = wrapper.build
    build.__signature__ = inspect.signature(layer.build)


# Keras applies `activity_regularizer` itself, to masked steps too, and fails on ragged outputs.
#
# It does so in `__call__`, unless the attribute reads None at the time.


_HIDDEN: contextvars.ContextVar[Any] = contextvars.ContextVar("tfops_activity", default=None)


class OwnActivityLoss(keras.Layer):
    """A layer that may apply its `activity_regularizer` itself."""

    def _call_without_activity_loss(self, *args: Any, **kwargs: Any) -> Any:
        token = _HIDDEN.set(self)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _HIDDEN.reset(token)

    @property
    def activity_regularizer(self) -> Any:
        return None if _HIDDEN.get() is self else self._regularizer

    @activity_regularizer.setter
    def activity_regularizer(self, value: Any) -> None:
        self._regularizer = keras.regularizers.get(value)


# Letting a layer read other values for some of its weights, with all else as usual.
#
# `StatelessScope` is the only way to do that without assigning. Its methods, `original_scope` and
# `collect_losses` aren't documented.


class Substitution(keras.StatelessScope):
    """A scope in which some variables read as other values.

    A plain `StatelessScope` also swallows assignments, which freezes dropout seeds and RNN state,
    drops activity losses and hides an enclosing scope. This one passes on the assignments, shows
    the enclosing scope, and keeps the losses in `losses` for the wrapper to add as its own.
    """

    def __init__(self, values: Iterable[tuple[keras.Variable, tf.Tensor]]) -> None:
        super().__init__(values, collect_losses=True, initialize_variables=False)

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self.__exit__(None, None, None)
        try:
            variable.assign(value)
        finally:
            self.__enter__()

    def add_loss(self, loss: tf.Tensor) -> None:
        # A copy: a layer reports the very tensors that it added, and this one is the wrapper's.
        self.losses.append(tf.identity(loss))


class OnlyIf(Substitution):
    """A scope whose losses, and assignments to floats, count only if `condition` is true."""

    def __init__(self, condition: tf.Tensor) -> None:
        super().__init__([])
        self._condition = condition

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if value.dtype.is_floating:
            old = self.get_current_value(variable)
            old = tf.convert_to_tensor(variable.value if old is None else old)
            value = tf.where(self._condition, value, tf.cast(old, value.dtype))
        super().add_update((variable, value))

    def add_loss(self, loss: tf.Tensor) -> None:
        self.losses.append(tf.where(self._condition, loss, tf.zeros_like(loss)))


# Settings that a wrapped layer has only while its wrapper is calling it.


_LOCK = threading.Lock()
# For each patched attribute: its own value, and the number of calls that need the patch.
_PATCHES: dict[tuple[keras.Layer, str], tuple[Any, int]] = {}


@contextlib.contextmanager
def _patched(layers: Iterable[keras.Layer], name: str, value: Any) -> Iterator[None]:
    """Calls in several threads may overlap, so the last one to end restores the attribute."""
    keys = [(layer, name) for layer in layers]
    with _LOCK:
        for key in keys:
            own, calls = _PATCHES.get(key, (getattr(*key), 0))
            _PATCHES[key] = (own, calls + 1)
            setattr(*key, value)
    try:
        yield
    finally:
        with _LOCK:
            for key in keys:
                own, calls = _PATCHES.pop(key)
                if calls > 1:
                    _PATCHES[key] = (own, calls - 1)
                else:
                    setattr(*key, own)


@contextlib.contextmanager
def passing_masks(layer: keras.Layer) -> Iterator[None]:
    """Keras 3.16's recurrent layers and models handle masks, but say that they don't."""
    kinds, inside = (keras.layers.RNN, keras.layers.Bidirectional), [x for _, x in walk(layer)]
    recurrent = [x for x in inside if isinstance(unwrapped(x), kinds)]
    model = [layer] if isinstance(layer, keras.Sequential) or is_graph(layer) else []
    # A rerun in the backward pass would come after the patch has ended, and lose the masks.
    no_rerun = without_remat(inside if recurrent and layer not in recurrent else [])
    with _patched(recurrent + model, "supports_masking", True), no_rerun:
        yield


def without_cudnn(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """On a GPU, an LSTM or a GRU would choose an op that XLA can't compile."""
    return _patched([x for _, x in walk(layer) if hasattr(x, "use_cudnn")], "use_cudnn", False)


def without_jit_compile(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """The property `jit_compile` would refuse, with a warning, to be set back to True."""
    return _patched([model], "_jit_compile", False)


def _is_rematerialised(layer: keras.Layer) -> bool:
    """A layer made under `RematScope` runs again in the backward pass, after any scope has ended.

    It keeps the mode in `_remat_mode`. The mode "activations" runs only the activation again.
    """
    return getattr(getattr(layer, "_remat_mode", None), "mode", "activations") != "activations"


def never_remat(layer: keras.Layer) -> None:
    if _is_rematerialised(layer):
        layer._remat_mode = None


def without_remat(layers: Iterable[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    with _LOCK:
        found = [x for x in layers if _is_rematerialised(x) or (x, "_remat_mode") in _PATCHES]
    return _patched(found, "_remat_mode", None)


# Keeping a wrapped layer out of `Model.quantize`, without changing that layer.
#
# Keras quantises every layer that it finds through the lists `_layers`. A layer that is taken off
# its owner's list is still saved and checkpointed, but the owner has to report its state.


class Enclosing(keras.Layer):
    """A wrapper that Keras takes for a layer with no sublayers."""

    def _enclose(self, layer: keras.Layer) -> None:
        self.layer = layer
        self._layers.clear()

    @property
    def supports_jit(self) -> bool:
        return self._own_supports_jit and all(x.supports_jit for _, x in walk(self.layer))

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._own_supports_jit = value

    @property
    def variables(self) -> list[keras.Variable]:
        return super().variables + self.layer.variables

    @property
    def weights(self) -> list[keras.Variable]:
        return super().weights + self.layer.weights

    @property
    def metrics(self) -> list[keras.Metric]:
        return super().metrics + self.layer.metrics

    @keras.Layer.trainable.setter
    def trainable(self, value: Any) -> None:
        keras.Layer.trainable.fset(self, value)
        self.layer.trainable = value


# What `keras.layers.RNN` expects of a cell, which a wrapper around one must pass on.


# `RNN` draws a cell's dropout masks before a sequence, and drops them after it, only if the cell is
# of this class. It has no public name.
_KeepsDropoutMasks: Any = inspect.getmro(keras.layers.LSTMCell)[-2]


def pass_for_cell(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """So that `RNN` takes a wrapped cell, and a stateful layer can be reset."""
    for name in ("state_size", "output_size", "get_initial_state", "reset_state"):
        if hasattr(layer, name):
            setattr(wrapper, name, getattr(layer, name))


class CellWrapper(_KeepsDropoutMasks):
    """A wrapper whose `layer`, if it is a cell, keeps one dropout mask for a whole sequence."""

    layer: keras.Layer

    def get_dropout_mask(self, step_input: Any) -> None:
        rows = keras.ops.shape(step_input)[0]
        for cell in self._cells():
            units = keras.tree.flatten(cell.state_size)[0]
            state = keras.ops.zeros((rows, units), step_input.dtype)
            if isinstance(cell, _KeepsDropoutMasks):
                cell.get_dropout_mask(step_input)
                cell.get_recurrent_dropout_mask(state)
            step_input = state  # as large as the input of the next cell in a stack

    def get_recurrent_dropout_mask(self, step_input: Any) -> None:
        """`get_dropout_mask` draws both."""

    def reset_dropout_mask(self) -> None:
        for cell in self._cells():
            if isinstance(cell, _KeepsDropoutMasks):
                cell.reset_dropout_mask()
                cell.reset_recurrent_dropout_mask()

    def reset_recurrent_dropout_mask(self) -> None:
        """`reset_dropout_mask` drops both."""

    def _cells(self) -> list[keras.Layer]:
        if isinstance(self.layer, keras.layers.StackedRNNCells):
            return self.layer.cells
        return [self.layer] if isinstance(self.layer, _KeepsDropoutMasks) else []


# Where LoRA keeps its factors: in attributes named after the weight that they update.
#
# A layer's `kernel` property holds the whole sum, but rounded to the compute dtype, in which a
# small weight vanishes.


def is_lora_factor(layer: keras.Layer, weight: keras.Variable) -> bool:
    return any(weight is x for other in layer.weights for x in lora_factors(layer, other))


def lora_factors(layer: keras.Layer, weight: keras.Variable) -> list[keras.Variable]:
    """The two factors of the update to `weight`, or none."""
    names = [f"lora_{weight.name}_{factor}" for factor in "ab"]
    return [getattr(layer, name) for name in names if hasattr(layer, name)]


def with_lora_update(layer: keras.Layer, weight: keras.Variable) -> tf.Tensor:
    value = tf.convert_to_tensor(weight)
    if pair := lora_factors(layer, weight):
        scale = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
        a, b = (tf.cast(tf.convert_to_tensor(factor), value.dtype) for factor in pair)
        value += scale * tf.matmul(a, b)
    return value


# Callbacks learn from a metric's `_direction` whether higher is better.


def pass_direction(wrapper: Any, metric: keras.Metric, rises: bool) -> None:
    if rises or hasattr(metric, "_direction"):
        wrapper._direction = getattr(metric, "_direction", "up")


# What Keras's own functions know and don't pass on, read from the call that is in progress.
#
# This feeds errors and reported figures alone. It never chooses what a model computes.


def _calls_of(*functions: str) -> Iterator[dict[str, Any]]:
    """The arguments of those of Keras's `functions` that run in this thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "").split(".")
        if module[0] == "keras" and "callbacks" in module:
            break  # code in a callback isn't part of the call that runs the callback
        if module[0] == "keras" and frame.f_code.co_name in functions:
            yield dict(frame.f_locals)
        frame = frame.f_back


def arguments_of(*functions: str) -> dict[str, Any]:
    return next(_calls_of(*functions), {})


def fit_has_class_weight() -> bool:
    """Whether `fit` was given `class_weight`, which a loss can't tell from sample weights."""
    return arguments_of("fit", "train_on_batch", "evaluate").get("class_weight") is not None


# Making the loss that `fit` and `evaluate` report a mean over steps.
#
# Keras averages the losses of the batches by their numbers of rows, and gives a loss no way to ask
# for other weights. So the loss finds the model's trackers in the call that is in progress, and
# corrects what they report. The gradients and the trackers' own variables stay as they are.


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


def count_batch(
    means: Means, loss: tf.Tensor, returned: tf.Tensor, steps: tf.Tensor, rows: tf.Tensor
) -> None:
    """`loss` is the mean over this replica's steps, and `returned` is what Keras gets."""
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    for mean, value, count in zip(means, (loss, returned), (steps, rows), strict=True):
        mean.update_state(tf.stop_gradient(value) * replicas, tf.cast(count, mean.dtype))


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


# Telling a layer's own attributes from those that Keras and TensorFlow keep on it.

# Those of Keras's that decide what a layer computes.
_SETTINGS = {"_trainable", "_dtype_policy", "_supports_masking", "autocast", "activity_regularizer"}
# What `build`, `compile` and `fit` add.
_ADDED = {
    "optimizer",
    "history",
    "loss_weights",
    "_compile_config",
    "_compile_loss",
    "_parent_path",
}


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    skipped, items = _bookkeeping(isinstance(layer, keras.Model)), vars(layer).items()
    return {name: x for name, x in items if name not in skipped and not name.startswith("_self_")}


@functools.cache
def _bookkeeping(is_model: bool) -> set[str]:
    bare = keras.Model(name="bare") if is_model else keras.Layer(name="bare")
    return (set(vars(bare)) | _ADDED) - _SETTINGS


def is_plain_dict(value: Any) -> bool:
    """Keras and TensorFlow each wrap a dict that is assigned to a layer."""
    return isinstance(value, dict) and type(value).__name__ in (
        "dict",
        "TrackedDict",
        "_DictWrapper",
    )


# Under a strategy, `fit` builds its model on the mean of the replicas' first batches. That fails
# for ragged ones, and the first replica's batch serves as well.


def build_on_first_replica(model: keras.Model) -> None:
    build = model._maybe_symbolic_build

    def on_first(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and model._distribute_strategy is not None:
            for *_, batches in itertools.islice(iterator, 1):
                data_batch = model.distribute_strategy.experimental_local_results(next(batches))[0]
        build(data_batch=data_batch)

    vars(model)["_maybe_symbolic_build"] = on_first


@contextlib.contextmanager
def keeping_losses(model: keras.Model) -> Iterator[None]:
    """For code in which the replicas meet, and so the others run, between a call and its loss.

    Keras keeps a call's added losses on the layers, where each replica replaces those of the last.
    """
    own = [(x, list(x._losses), set(x._loss_ids)) for _, x in walk(model)]
    yield
    for layer, losses, ids in own:
        layer._losses[:] = losses
        layer._loss_ids.clear()
        layer._loss_ids.update(ids)
