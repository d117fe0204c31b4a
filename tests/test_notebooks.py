"""The notebooks run, and their committed outputs are clean."""

import re

import nbformat
import pytest

from notebooks import run
from tests.axes import added


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


NOTEBOOKS = {path.stem: path for path in run.NOTEBOOKS}


@added(name=NOTEBOOKS)
def test_a_committed_notebook_is_small_and_clean(name):
    committed = nbformat.read(NOTEBOOKS[name], as_version=4)
    text = "".join(output.get("text", "") for output in outputs(committed))
    assert not re.search(r"site-packages|/tmp/|/home/|Warning|WARNING", text)
    assert NOTEBOOKS[name].stat().st_size < 300_000


@added(name=NOTEBOOKS)
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.full
def test_a_notebook_runs(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFOPS_QUICK", "1")
    committed = nbformat.read(NOTEBOOKS[name], as_version=4)
    assert figures(run.execute(NOTEBOOKS[name])) == figures(committed) > 0
