"""The state of one conversion, and the ways in which it makes a layer from the original's."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import keras

from tfops._keras.model_copy import Copier, copy_state, rebuild
from tfops._keras.stepwise import is_from_keras
from tfops._keras.sublayers import is_plain_graph, walk
from tfops._remove_padding.survey import FOLLOW_MASKS, Survey
from tfops.layers._real_steps import RealSteps

_OBJECTS = ("activation", "initializer", "regularizer", "constraint")  # how their names end
# With no weights, these still don't survive their configs.
_SHARED = (
    *(keras.layers.Lambda, keras.layers.TextVectorization),
    *(keras.layers.StringLookup, keras.layers.IntegerLookup),
)


class Use(NamedTuple):
    """One call in the original, with the copy's tensors as its arguments."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    old_outputs: list[keras.KerasTensor]
    old_shapes: dict[int, Any]  # by the id of each of the copy's tensors
    ragged: set[int]  # the ids of those that have steps

    @property
    def tensors(self) -> list[keras.KerasTensor]:
        found = keras.tree.flatten((self.args, self.kwargs))
        return [x for x in found if isinstance(x, keras.KerasTensor)]

    @property
    def x(self) -> keras.KerasTensor:
        return self.tensors[0]

    @property
    def options(self) -> dict[str, Any]:
        """The `mask` and `training` that the call was given."""
        return {k: x for k, x in self.kwargs.items() if k in ("mask", "training") and x is not None}


def refuse(operation: Any, advice: str) -> NoReturn:
    raise ValueError(
        "Each layer of `model` that gets steps must have a form for rows of any length. "
        f"Received: the {type(operation).__name__} `{operation.name}`. {advice}"
    )


def dtype_for(x: Any) -> str | None:
    """The dtype policy of a layer that must leave the tensor `x` in its own dtype."""
    dtype = keras.tree.flatten(x)[0].dtype
    return dtype if keras.backend.is_float_dtype(dtype) else None


class Port:
    """What has been made so far, so that shared layers stay shared and names stay unique."""

    def __init__(self, model: keras.Model, survey: Survey, vouched: set[int]) -> None:
        self.survey, self.vouched, self.met_steps = survey, vouched, False
        self.readers: dict[int, str] = {}  # the layers that read padding, described
        self.repeats: dict[int, Any] = {}  # the input of each RepeatVector, by its output's id
        self.counts_places = False  # whether some layer depends on where in its row a step is
        self.droppers: list[RealSteps] = []
        self._copier = Copier()
        self._copies: dict[int, Any] = {}
        self._made: dict[Any, Any] = {}
        self._changed: dict[int, Any] = {}
        found = [x for _, x in walk(model)]
        self._taken = {y.name for x in found for y in getattr(x, "operations", [x])}
        self._handed_on: set[int] = set()  # the operations whose names are in use
        self._bare: set[int] = set()  # those whose copies are called with no wrapper

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def name(self, operation: Any, role: str = "") -> str:
        """The name of `operation`, for the first layer to stand in its place with no `role`."""
        if not role and id(operation) not in self._handed_on:
            self._handed_on.add(id(operation))
            return operation.name
        stem = f"{operation.name}_{role or 'steps'}"
        names = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(1)))
        self._taken.add(name := next(x for x in names if x not in self._taken))
        return name

    def like(self, operation: Any, role: str = "") -> dict[str, Any]:
        """The arguments that every layer takes, for one that stands in for `operation`."""
        if not isinstance(operation, keras.Layer):
            return {"name": self.name(operation, role), "dtype": dtype_for(operation.output)}
        own = {"dtype": operation.dtype_policy, "trainable": operation.trainable}
        if not role:
            own["activity_regularizer"] = operation.activity_regularizer
        return {"name": self.name(operation, role), **own}

    def copy(self, layer: Any) -> Any:
        """The same layer or operator, with weights of its own."""
        if not isinstance(layer, keras.Layer):
            return type(layer).from_config(layer.get_config())
        if id(layer) not in self._copies:
            plain = is_plain_graph(layer)
            self._copies[id(layer)] = rebuild(layer, self.copy, {}) if plain else self._copy(layer)
        return self._copies[id(layer)]

    def _copy(self, layer: keras.Layer) -> keras.Layer:
        alone = is_from_keras(layer) and len(list(walk(layer))) == 1
        if alone and not layer.variables and not isinstance(layer, _SHARED):
            return self.remade(layer)
        try:
            copy = self._copier(layer)
        except TypeError as error:
            raise ValueError(
                "Each layer of `model` must be one that `from_config(get_config())` makes again, "
                "so its `__init__` must pass `**kwargs` on to Keras. "
                f"Received: the {type(layer).__name__} `{layer.name}`, or a layer inside it"
            ) from error
        self._copier.transfer()
        return copy

    def unchanged(self, layer: Any) -> Any:
        """The copy, for a call that gets no steps."""
        self.must_agree(layer, changed=False)
        copy = self.copy(layer)
        if id(layer) not in self._bare and copy is not layer:  # a wrapper may have taken the name
            copy.name = self.name(layer, "rows" if id(layer) in self._handed_on else "")
        self._bare.add(id(layer))
        self._handed_on.add(id(layer))
        return copy

    def must_agree(self, layer: Any, changed: Any) -> None:
        """A layer that needs another form for steps can't share its weights with its plain one."""
        if self._changed.setdefault(id(layer), changed) != changed and getattr(layer, "weights", 0):
            refuse(
                layer,
                "It is also called on a tensor with no steps. Name that one's input in `inputs`, "
                "or give each use a layer of its own.",
            )

    def wrapped(self, layer: keras.Layer) -> keras.Layer:
        """The copy, for a wrapper that takes over its activity regularizer."""
        if layer.activity_regularizer is None:
            return self.copy(layer)
        self.must_agree(layer, changed=True)
        if (copy := self.copy(layer)) is layer:
            refuse(layer, "Move its activity regularizer to an `ActivityRegularization` after it.")
        copy.activity_regularizer = None
        return copy

    def arguments(self, layer: keras.Layer) -> dict[str, Any]:
        """The layer's config, with its own functions and objects in place of their names."""
        config = layer.get_config()
        for name in config.keys() | {"activity_regularizer"}:
            if name.endswith(_OBJECTS) and hasattr(layer, name):
                value = getattr(layer, name)
                config[name] = self.copy(value) if isinstance(value, keras.Layer) else value
        return config | {"dtype": layer.dtype_policy}

    def remade(self, layer: keras.Layer, shape: Any = None, **changes: Any) -> keras.Layer:
        """One of Keras's layers with other arguments. With a `shape`, it is built and filled."""
        config = self.arguments(layer) | changes
        regularizer = config.pop("activity_regularizer")
        copy = type(layer)(**config)
        copy.activity_regularizer = regularizer
        if shape is not None:
            self.replaces(layer)
            copy.build(shape)
            copy_state(layer, copy, {})
        return copy

    def replaces(self, layer: keras.Layer) -> None:
        """Call this for a layer whose weights go to one of another form."""
        if getattr(layer, "lora_enabled", False) or layer.quantization_mode:
            refuse(layer, "Convert the model before you quantize it or enable LoRA.")
        self.must_agree(layer, changed=True)
        self._copier.claim(layer)

    def real_steps(self, maker: keras.Layer, y: keras.KerasTensor) -> keras.KerasTensor:
        """The output `y` of a layer that makes a mask, with no masked steps."""
        self.droppers.append(RealSteps(name=self.name(maker, "real"), dtype=dtype_for(y)))
        return self.droppers[-1](y)

    def reads_along(self, operation: Any) -> None:
        """Note an operation whose result for a real step may depend on the padding."""
        if not isinstance(operation, FOLLOW_MASKS) or id(operation) in self.survey.unmasked:
            self.readers[id(operation)] = f"`{operation.name}` ({type(operation).__name__})"
