"""The docstrings, the README, the manual and the notebooks all run."""

import doctest
import re

import keras
import nbformat
import numpy as np
import pytest
import tensorflow as tf

import tfops
from notebooks import run
from tests.axes import added, only
from tests.conformance.record import public
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", public())
@pytest.mark.usefixtures("op_by_op")
def test_docstring(name):
    names = {"keras": keras, "np": np, "tf": tf, "tfops": tfops}
    test = doctest.DocTestParser().get_doctest(public()[name].__doc__, names, name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.filterwarnings("ignore:Statistics for quantized inputs")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
@pytest.mark.slow
def test_page_examples(page):
    exec(compile("\n".join(examples(page)), page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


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


@added(name=only(NOTEBOOKS, lambda name: name == "3_ragged_text"))
@pytest.mark.slow
def test_a_notebook_runs(name, monkeypatch):
    monkeypatch.setenv("TFOPS_QUICK", "1")
    committed = nbformat.read(NOTEBOOKS[name], as_version=4)
    assert figures(run.execute(NOTEBOOKS[name])) == figures(committed) > 0
