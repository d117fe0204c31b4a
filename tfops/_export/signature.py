"""The serving signatures: functions of named, plain tensors around the model's own."""

import warnings
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfops._export import flat, padded


def signatures(serve: Any, specs: Any, given_names: list[Any], fills: list[Any]) -> dict[str, Any]:
    """`serve` takes one argument, described by `specs`. An input with a fill gets lengths too."""
    inputs = list(
        zip(_leaf_names(specs, given_names, "input"), tf.nest.flatten(specs), strict=True)
    )
    result = {"serving_default": _signature(serve, specs, inputs, flat)}
    inputs = [
        (name, spec if fill is None else padded.Filled(spec, fill))
        for (name, spec), fill in zip(inputs, fills, strict=True)
    ]
    outputs = _named_outputs(serve.get_concrete_function().structured_outputs)
    ranks = {getattr(x, "ragged_rank", 0) for _, x in inputs + outputs}
    unknown = any(
        getattr(x, "ragged_rank", 0) and x.shape.rank is None for _, x in inputs + outputs
    )
    if max(ranks) != 1 or unknown:
        return result
    for side in (inputs, outputs):
        ragged = {f"{name}_lengths" for name, x in side if getattr(x, "ragged_rank", 0)}
        if taken := sorted(ragged.intersection(dict(side))):
            warnings.warn(
                f"The export has no `serving_padded` signature, which needs the names {taken} for "
                "the lengths of rows. Rename those tensors to get one.",
                stacklevel=4,
            )
            return result
    return {**result, "serving_padded": _signature(serve, specs, inputs, padded)}


def _signature(serve: Any, specs: Any, inputs: list[tuple[str, Any]], form: ModuleType) -> Any:
    """`form` says how a ragged tensor is taken apart and put together."""
    arguments = _unique([part for pair in inputs for part in form.specs(*pair)])

    @tf.function(input_signature=list(arguments.values()), autograph=False)
    def serving(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = iter(tensors)
        assembled = [form.assemble(*pair, given) for pair in inputs]
        outputs = _named_outputs(serve(tf.nest.pack_sequence_as(specs, assembled)))
        return _unique([part for pair in outputs for part in form.tensors(*pair)])

    return serving.get_concrete_function()


def _named_outputs(outputs: Any) -> list[tuple[str, Any]]:
    leaves = tf.nest.flatten(outputs)
    return list(zip(_leaf_names(outputs, [None] * len(leaves), "output"), leaves, strict=True))


def _leaf_names(structure: Any, given: list[Any], stem: str) -> list[str]:
    """A name for each leaf, in the order of `tf.nest.flatten`."""
    if isinstance(structure, dict):
        leaves = [(key, tf.nest.flatten(structure[key])) for key in sorted(structure)]
        return [
            f"{key}_{i}" if len(x) > 1 else str(key) for key, x in leaves for i in range(len(x))
        ]
    return [name or f"{stem}_{i}" for i, name in enumerate(given)]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError(
            "The tensors of the signature must have distinct names. "
            f"Received: {[name for name, _ in pairs]}"
        )
    return dict(pairs)
