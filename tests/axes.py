"""Test axes that add up by default, and multiply under `pytest --full`."""

import itertools

import pytest

full = pytest.mark.full
PLAIN = pytest.param(False, id="plain")
COMPILED = pytest.param(True, id="xla", marks=pytest.mark.slow)
XLA = [PLAIN, COMPILED]


def only(values, wanted):
    """`values` as an axis on which the default run takes those that are `wanted`."""
    return [x if wanted(x) else _named(x, full) for x in values]


def added(**axes):
    """Parametrize a test, varying one axis at a time while the others have their first value.

    The other combinations are marked `full`. An axis named `xla` or `policy` goes to that fixture.
    """
    lists = [[x if hasattr(x, "marks") else _named(x) for x in axis] for axis in axes.values()]
    cases = []
    for chosen in itertools.product(*lists):
        varied = sum(x is not axis[0] for x, axis in zip(chosen, lists, strict=True))
        marks = [mark for x in chosen for mark in x.marks] + [full] * (varied > 1)
        values = (x.values[0] for x in chosen)
        cases.append(pytest.param(*values, id="-".join(x.id for x in chosen), marks=marks))
    fixtures = [name for name in axes if name in ("xla", "policy")]
    parametrize = pytest.mark.parametrize(list(axes), cases, indirect=fixtures)
    return lambda test: parametrize(pytest.mark.usefixtures(*fixtures)(test) if fixtures else test)


def _named(value, *marks):
    return pytest.param(value, id=getattr(value, "__name__", None) or str(value), marks=marks)
