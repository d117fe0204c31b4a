"""The bases of the layers over steps."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfops._core import mode
from tfops._core.packing import front_mask, pad_rows
from tfops._core.room import in_jit, is_compiled_whole, own_work
from tfops._keras import stored
from tfops._keras.base import BaseLayer, Form
from tfops._keras.lost_masks import check_mask, in_its_model, lost_source
from tfops._keras.private import masks_of, only_finds_shapes, with_logits
from tfops._keras.shapes import Shape, comes_later, is_nested, is_ragged, shapes_of, split_shape
from tfops._keras.sources import Source, mark, step_arguments
from tfops._keras.steps import Steps, misfit, within_steps
from tfops._keras.stepwise import ignores_zeros

_UNMASKED: contextvars.ContextVar[list["StepLayer"]] = contextvars.ContextVar("tfops_unmasked")


@contextlib.contextmanager
def unmasked_layers() -> Iterator[list["StepLayer"]]:
    """Collect the layers that are traced on dense rows of any length, with no mask."""
    token = _UNMASKED.set([])
    try:
        yield _UNMASKED.get()
    finally:
        _UNMASKED.reset(token)


class StepLayer(stored.Stored, BaseLayer):
    """A layer over the steps of a ragged batch, or of a padded one with a mask.

    A subclass writes `_compute` and `compute_output_shape`.
    """

    _over_steps = True
    _reads_rows = True  # false for a layer that treats each step alone
    _needs_mask = True  # false if padding changes no real step, and so may go on to the next layer
    _steps_position = 0  # which of the inputs gives the output its steps
    _takes_none = False  # true for a wrapper, whose own layer may have optional inputs
    _has_checked = False  # whether any call has had values to check, such as indices

    def __init__(self, **kwargs: Any) -> None:
        # These two come from a config. An export needs the second where Keras forgets `ragged`.
        self._format = kwargs.pop(stored.KEY, stored.FORMAT)
        self._had_ragged_rows = kwargs.pop("had_ragged_rows", False)
        super().__init__(**kwargs)
        self.supports_jit = False  # `_form_changed` turns it on if the input is padded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._takes_none and (args or "inputs" in kwargs):
            self._refuse_none(args[0] if args else kwargs["inputs"])
        given = step_arguments(args, kwargs)
        if any(isinstance(x, keras.KerasTensor) for x in given):
            return super().__call__(*args, **kwargs)
        with contextlib.nullcontext() if all(map(is_ragged, given)) else in_its_model(self):
            with own_work():
                outputs, source = super().__call__(*args, **kwargs), None
            if not (self._needs_mask or tf.executing_eagerly()):
                source = lost_source(self, 0, given[0], None)
        for y in keras.tree.flatten(outputs):
            mark(y, Source(f"`{self.name}`", ragged=True) if is_ragged(y) else source)
        return outputs

    def _refuse_none(self, inputs: Any) -> None:
        several = isinstance(inputs, list | tuple)
        for i, x in enumerate(inputs if several else [inputs]):
            if x is None:
                raise ValueError(
                    f"The `inputs` of `{self.name}` must not be or hold None; leave out an input "
                    f"that you don't need. Received: None{f' at position {i}' if several else ''}"
                )

    def _form_changed(self) -> None:
        """Allow XLA only for padded input, and no values to check.

        On ragged input it would compile for each length, and it drops checks.
        """
        self._had_ragged_rows |= self._form is Form.RAGGED
        compiles = self._form is Form.PADDED and not self._has_checked
        self.supports_jit = compiles and self._can_keep_shapes()

    def _checks_values(self, inputs: Any, **options: Any) -> bool:
        """Whether a call with these arguments has values to check."""
        return False

    def _note_checks(self, checks: bool) -> bool:
        """Keep Keras's XLA off from the first call that `checks` values. Returns `checks`."""
        if checks:
            self._has_checked, self.supports_jit = True, False
        return checks

    def _refuse_xla(self, training: Any, x: Any) -> None:
        """Call this where values are checked. Under XLA a failed check can only give NaN."""
        if not is_compiled_whole() or in_jit() or only_finds_shapes():
            return
        if training or not x.dtype.is_floating:
            stored.refuse(
                self,
                f"`{self.name}` must not train, or work on integers, in a function that XLA "
                "compiles. XLA drops the layer's checks, so a bad index or length would spoil the "
                "weights or go unnoticed. Use `tfops.jit` in place of `jit_compile=True`. "
                f"Received: such a call, with training={training} on {x.dtype.name}",
            )

    def _can_keep_shapes(self) -> bool:
        """Whether the layer is known to give the same results on rows with filler."""
        return ignores_zeros(self._regularizer)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        return self._run(inputs, mask, training)

    def _run(self, inputs: Any, mask: Any, training: bool | None, **options: Any) -> Any:
        """The `options` go to `_compute`."""
        with mode.for_layer(training):
            steps, others = self._read(inputs, mask)
            if self._note_checks(self._checks_values(inputs, **options)):
                self._refuse_xla(training, keras.tree.flatten(inputs)[0])
            with mode.with_room(steps.room):
                return self._restore(self._compute(steps.rows, **others, **options), steps)

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        """The real steps, and any further arguments of `_compute`."""
        return self._steps(inputs, mask), {}

    def _compute(self, rows: tf.RaggedTensor) -> Any:
        """The layer's maths, on ragged rows."""
        raise NotImplementedError

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        """The outputs in the form of the input: ragged or padded."""
        return steps.restore(outputs.flat_values)

    def _steps(self, inputs: Any, mask: Any, position: int = 0, room: bool = True) -> Steps:
        """The steps of the input at `position`. Without `room`, a padded batch gets no filler."""
        if within_steps(mask):
            stored.refuse(self, misfit(inputs, mask))
            mask = None
        room = room and is_compiled_whole() and self._can_keep_shapes()
        steps = Steps(inputs, mask, allow_room=room)
        self._check_mask(inputs, mask, position)
        return steps

    def _check_mask(self, inputs: Any, mask: Any, position: int = 0) -> None:
        if not is_ragged(inputs) and mask is None and inputs.shape[1] is None:
            _UNMASKED.get([]).append(self)
        if self._needs_mask or mask is not None:
            check_mask(self, position, inputs, mask)

    def _features(self, shape: Shape, built_for: int | None = None) -> int:
        if len(shape) < 3 or shape[-1] is None:
            raise ValueError(
                f"The input of `{self.name}` must have shape [rows, steps, features], with a fixed "
                "number of features; `tf.ragged.constant` leaves the features ragged unless it is "
                f"given `ragged_rank=1`. Received: shape {tuple(shape)}"
            )
        if built_for not in (None, shape[-1]):
            raise ValueError(
                f"The input of `{self.name}` must have the {built_for} features that it was built "
                f"for, on the last axis. Received: shape {tuple(shape)}"
            )
        return shape[-1]

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Any:
        self._note_checks(self._checks_values(inputs))
        shapes, given = self.compute_output_shape(shapes_of(inputs)), keras.tree.flatten(inputs)
        dtype, ragged = self._output_dtype(given[0]), self._ragged(*given)
        if isinstance(shapes, list):
            return [keras.KerasTensor(shape, dtype, ragged=ragged) for shape in shapes]
        return keras.KerasTensor(shapes, dtype, ragged=ragged)

    def _output_dtype(self, first: keras.KerasTensor) -> str:
        return first.dtype

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_ragged(inputs[0])

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self.activity_regularizer)
        own = {"activity_regularizer": regularizer, "had_ragged_rows": self._had_ragged_rows}
        return {**super().get_config(), **own, stored.KEY: self._format}


class RowLayer(StepLayer):
    """A `StepLayer` that gives one dense result for each row, and so uses up the mask."""

    _has_steps = (False,)
    _uses_up_mask = True

    def _restore(self, outputs: Any, steps: Steps) -> Any:
        return outputs

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_nested(inputs[0])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None


class WindowLayer(StepLayer):
    """In a padded batch, the steps of rows whose lengths change move to the front."""

    _window: Any  # has `keeps_lengths` and `output_length`, as a `Window` does

    def _restore(self, outputs: tf.RaggedTensor, steps: Steps) -> Any:
        if self._window.keeps_lengths or steps.are_like:
            return steps.restore(outputs.flat_values)
        if not steps.padded:
            return outputs
        mask = self._output_mask(steps.inputs, steps.mask)
        return with_logits(lambda x: pad_rows(x, mask), outputs.flat_values)

    def _output_mask(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return front_mask(inputs, mask, self._window.output_length)

    def _output_steps(self, steps: int | None) -> int | None:
        return None if steps is None else self._window.output_length(steps)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None or self._window.keeps_lengths:
            return mask
        if comes_later(inputs) or isinstance(inputs, tf.RaggedTensor):
            return None
        return self._output_mask(inputs, mask)


def single(value: Any) -> Any:
    """Keras's 1D layers also take, and report, their sizes as tuples of one."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


def is_pair(shapes: Any) -> bool:
    return isinstance(shapes[0], Sequence | tf.TensorShape)


class PairLayer(StepLayer):
    """Called on `[x, other]`, it gives the features of `x` on the steps of the other."""

    _call_form: str  # as in "[x, indices]"
    _other_needs_mask = False
    _steps_position = -1

    def _checks_values(self, inputs: Any, **options: Any) -> bool:
        return keras.tree.is_nested(inputs)

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        self._check_pair(shapes_of(inputs))
        masks = masks_of(inputs, mask)
        room = not any(map(is_ragged, inputs))  # either both get filler, or neither does
        x = self._steps(inputs[0], masks[0], 0, room)
        if self._other_needs_mask:
            return self._steps(inputs[1], masks[1], 1, room), {"x": x.rows}
        return Steps(inputs[1], masks[1], allow_room=x.room), {"x": x.rows}

    def _check_pair(self, shapes: Any) -> None:
        if len(shapes) != 2 or not is_pair(shapes) or min(map(len, shapes)) < 2:
            raise ValueError(
                f"`{self.name}` must be called on {self._call_form}, each of shape "
                f"[rows, steps, ...]. Received: shapes {shapes}"
            )

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return masks_of(inputs, mask)[1]

    def compute_output_shape(self, input_shape: Any) -> Shape:
        self._check_pair(input_shape)
        return (*split_shape(input_shape[1])[0], *split_shape(input_shape[0])[1])

    def _ragged(self, *inputs: keras.KerasTensor) -> bool:
        return is_ragged(inputs[-1])


class GrowingLayer(PairLayer, WindowLayer):
    """Called on `x`, it is a `WindowLayer` whose rows grow. On `[x, like]`, it is a `PairLayer`."""

    _call_form = "x or [x, like]"
    _other_needs_mask = True

    def _read(self, inputs: Any, mask: Any) -> tuple[Steps, dict[str, Any]]:
        if not keras.tree.is_nested(inputs):
            return self._steps(inputs, mask), {}
        steps, others = super()._read(inputs, mask)
        steps.are_like = True
        return steps, others

    def _compute(self, rows: tf.RaggedTensor, x: Any = None, **options: Any) -> Any:
        return self._grow(*((rows, None) if x is None else (x, rows)), **options)

    def _grow(self, x: tf.RaggedTensor, like: tf.RaggedTensor | None) -> Any:
        raise NotImplementedError

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        base = PairLayer if keras.tree.is_nested(inputs) else WindowLayer
        return base.compute_mask(self, inputs, mask)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        if is_pair(input_shape):
            return super().compute_output_shape(input_shape)
        outer, step = split_shape(input_shape)
        return (*outer[:-1], self._output_steps(outer[-1]), *step)
