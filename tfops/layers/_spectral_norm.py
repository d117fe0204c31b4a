"""Spectral normalisation as a reparametrisation of another layer's weights."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfops._core import checks, mode
from tfops._core.indexing import accumulator
from tfops._keras.base import BaseLayer, register
from tfops._keras.private import (
    CellWrapper,
    Enclosing,
    Substitution,
    never_remat,
    pass_for_cell,
    take_signatures,
    takes_training,
    without_remat,
)
from tfops._keras.shapes import symbolic
from tfops._keras.spectral import (
    ConvolutionMap,
    LinearMap,
    Normalising,
    Target,
    check_not_quantised,
    find_targets,
    linear_maps,
    short_names,
)
from tfops._keras.step_layer import StepLayer
from tfops._keras.stepwise import ignores_zeros
from tfops._keras.sublayers import (
    built_shape,
    finish_building,
    fully_built,
    walk,
    weights_have_values,
)
from tfops._keras.wrapper import check_layer
from tfops.raw._spectral.power_iteration import MAX_ITERATIONS, check_tolerance

# The first gain of a weight of zeros. At 0 it would never learn. At 1, the first update would take
# the weight's norm from 0 to 1, however small the learning rate.
_GAIN_OF_ZEROS = 1e-4
_TOLERANCE = 0.01  # unless the user gives one, or `power_iterations`


@register
class SpectralNorm(Normalising, Enclosing, BaseLayer, CellWrapper):
    """Make a layer compute with `W / sigma`, where sigma is the largest singular value of `W`.

    This is Miyato et al.'s normalisation (arXiv:1802.05957), in training and in inference. The
    stored `W` is never overwritten, and the gradient flows through sigma. Each call works sigma
    out to within 1%, starting from the weights `u` and `v`. Those advance only when the layer is
    trainable and called with `training=True`. The result doesn't depend on the scale of `W`.

    Args:
        layer: The layer to wrap, which stays available as `.layer`. Set any `dtype` on it.
        power_iterations: If given, estimate sigma by this many power iterations in each call, as
            the paper does. That is cheaper, but low, so the true norm can be well above 1.
        weight_names: The weights to normalise, such as `["kernel"]` or `["query/kernel"]`. None
            picks every kernel and embedding table of the layer and its sublayers.
        axis: The output axis or axes of each weight. None picks them by the layer's kind.
        max_norm: If given, only shrink: scale by `min(1, max_norm / sigma)`.
        operator_norm: Whether to take sigma of a convolution as a linear map on the input's size,
            rather than of its kernel as a matrix.
        epsilon: Added to the norms in the iteration, relative to the vectors' scale.
        seed: For the first `u` and `v`. None is the same as 0.
        tolerance: The relative error of sigma to allow, in place of 0.01 or of `power_iterations`.
            A call takes at most 768 steps. On a GPU, TensorFloat-32 may limit it to 1e-3.
        per_group: Whether each group of a grouped or depthwise convolution has its own sigma.
        learn_gain: Whether to compute with `gain * W / sigma`, with a trainable gain for each sigma
            (Zhai et al., arXiv:2303.06296). The gain starts at sigma, so a trained layer keeps its
            outputs. The norm is then the gain, and is not bounded.

    Shapes:
        Those of `layer`. Its arguments, masks, losses and state pass through.

    >>> dense = keras.layers.Dense(2, kernel_initializer=keras.initializers.Identity(4.0))
    >>> layer = tfops.layers.SpectralNorm(dense)
    >>> layer(tf.constant([[1.0, 2.0]])).numpy().round(3).tolist()
    [[1.0, 2.0]]
    >>> round(float(layer.sigma["kernel"]), 3)
    4.0
    """

    _arguments = (
        *("power_iterations", "weight_names", "axis", "max_norm", "operator_norm"),
        *("epsilon", "seed", "tolerance", "per_group", "learn_gain"),
    )
    _has_steps = (False,)  # with no mask, the activity loss covers all of the outputs
    _treats_samples_alone = True  # provided that the wrapped layer does too

    def __init__(
        self,
        layer: keras.Layer,
        power_iterations: int | None = None,
        *,
        weight_names: Sequence[str] | None = None,
        axis: int | Sequence[int] | None = None,
        max_norm: float | None = None,
        operator_norm: bool = False,
        epsilon: float = 1e-12,
        seed: int | None = None,
        tolerance: float | None = None,
        per_group: bool = False,
        learn_gain: bool = False,
        **kwargs: Any,
    ) -> None:
        take_signatures(self, check_layer(layer))
        dtype = kwargs.pop("dtype", None)
        if dtype is not None and keras.dtype_policies.get(dtype).name != layer.dtype_policy.name:
            raise ValueError(
                "`dtype` must be set on the wrapped layer, whose policy SpectralNorm follows. "
                f"Received: dtype={dtype!r} around a layer with {layer.dtype_policy.name!r}"
            )
        # Under a mixed policy of its own, the wrapper would read the weights in half precision.
        super().__init__(**{**kwargs, "dtype": layer.variable_dtype, "autocast": False})
        self._enclose(layer)
        self._over_steps = isinstance(layer, StepLayer)
        self._own_supports_jit = not self._over_steps or ignores_zeros(self.activity_regularizer)
        never_remat(self)  # a second run would advance `u` and `v` again
        if power_iterations is not None:
            power_iterations = checks.integer(
                "power_iterations", power_iterations, 1, MAX_ITERATIONS
            )
        self.power_iterations = power_iterations
        self.weight_names = _check_names(weight_names)
        self.axis = _check_axis(axis)
        if max_norm is not None:
            max_norm = checks.magnitude("max_norm", max_norm, allow_zero=False)
        self.max_norm = max_norm
        self.operator_norm = operator_norm
        self.epsilon = checks.magnitude("epsilon", epsilon, allow_zero=True)
        self.seed = None if seed is None else checks.integer("seed", seed, 0)
        self.tolerance = check_tolerance(tolerance)
        self.per_group = per_group
        if learn_gain and max_norm is not None:
            raise ValueError(
                "`learn_gain=True` needs `max_norm=None`, since a learned gain undoes any bound. "
                f"Received: max_norm={max_norm}"
            )
        self.learn_gain = learn_gain
        self.supports_masking = layer.supports_masking
        self._maps: list[LinearMap] = []
        self._vectors: list[keras.Variable] = []  # u and v of the first map, then of the second...
        self._gains: list[keras.Variable] = []
        if not self.trainable:
            layer.trainable = False
        self._passes_training = takes_training(layer)
        pass_for_cell(self, layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built and not fully_built(self.layer):
            # Unlike `build`, this shows the layer the dtypes and keywords of its arguments.
            with self._building(), keras.name_scope(self.name):
                self._call_symbolically(args, kwargs)
        return super().__call__(*args, **kwargs)

    def _building(self) -> contextlib.AbstractContextManager[Any]:
        """The scope to build in. A gain needs the weight's value, so with one, build eagerly."""
        return tf.init_scope() if self.learn_gain else contextlib.nullcontext()

    def _call_symbolically(self, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = keras.tree.map_structure(symbolic, (args, self._inner_keywords(kwargs)))
        return self.layer(*args, **kwargs)

    def _inner_keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in kwargs.items() if k != "training" or self._passes_training}

    def build(self, *args: Any, **kwargs: Any) -> None:
        with self._building():
            self._build(args, kwargs)

    def _build(self, args: Any, kwargs: dict[str, Any]) -> None:
        if not self.layer.built:
            self.layer.build(*args, **kwargs)
        if self._maps:
            return
        finish_building(self.layer)
        targets = self._find_targets()
        for linear_map in linear_maps(targets, self.axis, self.operator_norm, self.per_group):
            self._add_vectors(linear_map)
            if self.learn_gain:
                self._add_gain(linear_map)
            self._maps.append(linear_map)
        self._enclose(self.layer)  # which may have made its sublayers by now

    def _find_targets(self) -> list[Target]:
        for _, layer in walk(self.layer):
            check_not_quantised(layer)
        targets = find_targets(self.layer, self.weight_names)
        held = [weight.name for weight in self.layer.weights]
        for name in self.weight_names or ():
            if not any(target.answers_to(name) for target in targets):
                raise ValueError(
                    "`weight_names` must name weights of rank 2 or more. "
                    f"Received: {name!r} for the layer `{self.layer.name}`, which has {held}"
                )
        if not targets:
            raise ValueError(
                "`layer` must have a kernel or an embedding table that isn't normalised already; "
                f"name any other in `weight_names`. Received: `{self.layer.name}`, which has {held}"
            )
        return targets

    def _add_vectors(self, linear_map: LinearMap) -> None:
        """Add `u` and `v`. They converge in their initializers, since the weight may come later."""
        dtype = accumulator(tf.as_dtype(linear_map.target.variable.dtype))
        seed = self.seed or 0

        # A zero `v` counts as stale, which makes the iteration run until it converges. While a
        # graph is being traced the weight may have no value yet, so the first call does that.
        def first_u(shape: Any, dtype: str) -> tf.Tensor:
            start = tf.math.l2_normalize(keras.random.normal(shape, dtype=dtype, seed=seed))
            zeros = tf.zeros(linear_map.sizes[1], dtype)
            return self._run(linear_map, start, zeros).u if weights_have_values() else start

        def first_v(shape: Any, dtype: str) -> tf.Tensor:
            zeros = tf.zeros(shape, dtype)
            if not weights_have_values():
                return zeros
            return self._run(linear_map, tf.convert_to_tensor(u), zeros).v

        u = self._add("u", linear_map.sizes[:1], first_u, dtype.name)
        self._vectors += [u, self._add("v", linear_map.sizes[1:], first_v, dtype.name)]

    def _add_gain(self, linear_map: LinearMap) -> None:
        u, v = self._vectors[-2:]

        def first_gain(shape: Any, dtype: str) -> tf.Tensor:
            sigma = self._run(linear_map, tf.convert_to_tensor(u), tf.convert_to_tensor(v)).sigma
            sigma = tf.reshape(tf.cast(sigma, dtype), shape)
            return tf.where(sigma > 0, sigma, tf.cast(_GAIN_OF_ZEROS, sigma.dtype))

        gain = self._add("gain", linear_map.sigma_shape, first_gain, u.dtype, trainable=True)
        gain.trainable = self.trainable and linear_map.target.owner.trainable
        self._gains.append(gain)

    def _add(
        self, name: str, shape: Any, initializer: Any, dtype: str, trainable: bool = False
    ) -> keras.Variable:
        """A weight of the map that is being added."""
        weight = self.add_weight(
            name=f"{name}_{len(self._maps)}" if self._maps else name,
            shape=shape,
            initializer=initializer,
            dtype=dtype,
            trainable=trainable,
            autocast=False,
            aggregation="none" if trainable else "only_first_replica",
        )
        setattr(self, f"_{weight.name}", weight)  # `tf.train.Checkpoint` skips Keras's lists
        return weight

    def _run(
        self, linear_map: LinearMap, u: tf.Tensor, v: tf.Tensor, training: bool = False
    ) -> Any:
        tolerance = self.tolerance or (None if self.power_iterations else _TOLERANCE)
        with mode.for_layer(training):
            return linear_map.normalise(
                *(linear_map.target.value(), u, v),
                power_iters=self.power_iterations or 1,
                eps=self.epsilon,
                adaptive=True,
                max_norm=self.max_norm,
                tolerance=tolerance,
            )

    def _normalise(self, training: bool) -> list[tuple[Target, tf.Tensor, tf.Tensor]]:
        """Each target, the value to compute with, and its sigma."""
        results = []
        for i, linear_map in enumerate(self._maps):
            u, v = self._vectors[2 * i : 2 * i + 2]
            result = self._run(
                linear_map, tf.convert_to_tensor(u), tf.convert_to_tensor(v), training
            )
            if training and self.trainable:
                u.assign(result.u)
                v.assign(result.v)
            value = result.weight
            if self.learn_gain:
                gain = linear_map.per_weight(tf.convert_to_tensor(self._gains[i]))
                value = tf.cast(gain * tf.cast(value, gain.dtype), value.dtype)
            results.append((linear_map.target, value, result.sigma))
        return results

    def _assignments(self, training: bool = False) -> list[tuple[keras.Variable, tf.Tensor]]:
        return [
            x for target, value, _ in self._normalise(training) for x in target.assignments(value)
        ]

    @property
    def sigma(self) -> dict[str, tf.Tensor]:
        """The present estimate for each weight, by name. With `per_group`, one for each group."""
        names = short_names([linear_map.target for linear_map in self._maps])
        return dict(zip(names, (sigma for *_, sigma in self._normalise(False)), strict=True))

    def _true_norms(self) -> list[tuple[str, float]]:
        """The path of each weight, and the norm of what the layer computes with."""
        found = []
        for linear_map, (target, value, _) in zip(self._maps, self._normalise(False), strict=True):
            wide = tf.cast(value, self._vectors[0].dtype)
            u, v = (tf.ones(size, wide.dtype) for size in linear_map.sizes)
            with mode.for_layer(False):
                sigma = linear_map.normalise(wide, u, v, tolerance=1e-5).sigma
            found.append((target.variable.path, float(np.max(sigma))))
        return found

    def call(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self.call).bind(*args, **kwargs).arguments
        self._check_input_size(next(iter(given.values())))
        scope = Substitution(self._assignments(bool(given.get("training"))))
        with scope, without_remat(x for _, x in walk(self.layer)):
            outputs = self.layer(*args, **self._inner_keywords(kwargs))
        for loss in scope.losses:
            self.add_loss(loss)
        return outputs

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "SpectralNorm needs float weights: call `remove_spectral_norm` first, then quantise. "
            f"Received: a call of `quantize` on `{self.name}`, which stays as it was"
        )

    def _check_input_size(self, inputs: Any) -> None:
        """An operator norm holds for the input size that it was taken on."""
        if not any(isinstance(x, ConvolutionMap) for x in self._maps):
            return
        built = built_shape(self.layer)
        if built and tf.is_tensor(inputs) and not inputs.shape[1:].is_compatible_with(built[1:]):
            raise ValueError(
                "With `operator_norm=True` the input must keep the size that the layer was built "
                f"for, {tuple(built[1:])}. Received: shape {inputs.shape}"
            )

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # Fresh tensors: the wrapped layer's own belong to a graph that the model isn't part of.
        return keras.tree.map_structure(symbolic, self._call_symbolically(args, kwargs))

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return self.layer.compute_mask(inputs, previous_mask)

    def load_own_variables(self, store: Any) -> None:
        try:
            super().load_own_variables(store)
        except ValueError as error:
            raise ValueError(
                f"The file must hold the vectors `u` and `v` of `{self.name}`, and its gains only "
                "if `learn_gain=True`. For one written with Keras's SpectralNormalization, follow "
                "the recipe in tfops's docs/porting.md. "
                f"Received: other weights ({error})"
            ) from None

    def get_config(self) -> dict[str, Any]:
        return {key: value for key, value in super().get_config().items() if key != "dtype"}


def _check_names(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = (names,) if isinstance(names, str) else names
    if (
        not isinstance(listed, Sequence)
        or not listed
        or not all(isinstance(x, str) for x in listed)
    ):
        raise ValueError(f"`weight_names` must be a list of names. Received: {names!r}")
    return tuple(listed)


def _check_axis(axis: Any) -> tuple[int, ...] | None:
    if axis is None:
        return None
    listed = axis if isinstance(axis, Sequence) and axis else [axis]
    return tuple(checks.integer("axis", x, -32, 31) for x in listed)
