"""What a symbolic tensor was computed from, before there is a model to ask.

`keras.utils.get_source_inputs` follows every path, so its time doubles with each residual block.
"""

from collections.abc import Callable, Iterable

import keras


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


def has_mask(x: keras.KerasTensor) -> bool:
    return getattr(x, "_keras_mask", None) is not None
