"""Compiling a function or a model on ragged batches whole, once for each of a few sizes.

`function.py` has the two steps: a plain one that adds filler, and the XLA program. `sizes.py` says
how much filler, `filler.py` finds code that would count it, and `verdict.py` brings the checks on
values out of the program. `operators.py` makes `x + y` work on rows with filler. `model.py` puts
Keras's steps through all that.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

from tfops._jit.function import compiled
from tfops._jit.model import compile_steps

T = TypeVar("T", bound=Callable[..., Any])


def jit(function: T) -> T:
    """Compile a model or a function on ragged batches whole with XLA, for all lengths.

    Each batch is filled up to one of a few sizes, and the filler reaches no result, gradient or
    statistic. Batches whose total lengths span a factor of 4 take at most 6 compilations, for one
    number of rows. Bad values raise their usual errors, and leave every variable as it was. Code
    that would count the filler, such as a mean over `flat_values`, is refused with its name.

    Args:
        function: A Keras model, before or after `compile`, whose `fit`, `evaluate`, `predict` and
            `*_on_batch` are then compiled. Or a function of nests of dense and ragged tensors. It
            may be called eagerly, in a `tf.function`, in `strategy.run` and under a tape.

    Returns:
        The same model, or the compiled function. `model(x)`, saving and exporting don't change.

    >>> softmax = tfops.jit(tfops.raw.sequence_softmax)
    >>> softmax(tf.ragged.constant([[3.0, 3.0], [7.0]])).to_list()
    [[0.5, 0.5], [1.0]]
    """
    if isinstance(function, keras.Model):
        compile_steps(function)
        return function
    if not callable(function):
        raise TypeError(f"`function` must be a Keras model or a function. Received: {function!r}")
    return compiled(function, autograph=True)
