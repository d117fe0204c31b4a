"""The code in the docstrings, the README and the manual runs, and the reference is complete."""

import doctest
import importlib.util
import inspect
import os
import re
import shutil
import tomllib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfops
from tests import helpers
from tests.axes import added, only
from tests.conformance.record import public
from tests.forked import run_forked
from tests.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
WITH_OTHER_LIBRARIES = {"export.md", "porting.md", "serving.md"}  # each has a test of its own


def read(page):
    return page.read_text(encoding="utf-8")


def code(page, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", read(page), re.S | re.M))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def run_python(*arguments):
    """In a fresh process, which keeps other frameworks out of the one that runs the tests."""
    # `CI` turns OpenVINO's telemetry off.
    return run_forked(*arguments, no_proxy="127.0.0.1", CI="true")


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


PLAIN_PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in PAGES
    if code(page) and page.name not in WITH_OTHER_LIBRARIES
}


# The tree page is the slowest, and the quickstart trains and exports the same kind of model.
@added(name=only(PLAIN_PAGES, lambda name: name != "docs/trees.md"))
@pytest.mark.slow
@pytest.mark.long
def test_page_examples(name, pytestconfig):
    """In a fresh process, since a page can leave state behind, such as a strategy's collectives."""
    filters = [*pytestconfig.getini("filterwarnings"), "ignore:Statistics for quantized inputs"]
    run_python(ROOT / "tests" / "run_page.py", code(PLAIN_PAGES[name]), *filters)


@needs("openvino")
@pytest.mark.slow
@pytest.mark.long
def test_the_export_page():
    run_python("-c", code(DOCS / "export.md"))


@needs("openvino")
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "layers",
    [
        pytest.param(
            [
                *("SequencePool()(x)", "SequencePool('mean')(x)", "SequenceConv(8, 3)(x)"),
            ],
            id="pools_and_conv",
        ),
        pytest.param(
            [
                "TreeCoding()([TreeConv(4, max_depth=3)([x, parents]), parents])",
                *("SequenceWindowPool(5, 1, 'same')(x)", "SequenceConv(8, 3, groups=2)(x)"),
                *("SequenceSoftmax()(x)", "SequencePool('sqrt')(x)", "TreeConv(4)([x, parents])"),
                *("SequenceConv(8, 3, strides=2)(x)", "SequenceConvPool(8, 3)(x)"),
                *("SequenceConvTranspose(4, 3, strides=2)(x)", "SequenceUpSampling(2)(x)"),
                *(
                    "SequenceConv(8, 4, strides=2, padding=2)(x)",
                    "SequenceConvTranspose(4, 3, 2, padding=1)(x)",
                ),
                *("SequenceWindowPool(3)(x)", "SequenceWindowPool(3, pool_type='mean')(x)"),
                *(f"SequencePool({kind!r})(x)" for kind in ("sum", "first", "last")),
                *("SequenceTopK(2)(x)", "SequenceGroupNorm(2)(x)", "ShuffleChannel(2)(x)"),
                *("PerStep(keras.layers.Dense(3))(x)", "TreePool('three_way')([x, parents])"),
                *(f"{name}([x, parents])" for name in ("TreeCoding()", "TreeParent()")),
                *(f"{name}([x, parents])" for name in ("TreeLSTM(3)", "SequenceGather()")),
            ],
            id="others",
        ),
    ],
)
@pytest.mark.full  # the export page runs OpenVINO too
def test_the_layers_that_work_in_openvino(layers):
    wrong = run_python(ROOT / "tests" / "in_openvino.py", *layers).split()
    assert dict(zip(layers, wrong, strict=True)) == dict.fromkeys(layers, "0")


@needs("torch")
@pytest.mark.slow
def test_the_porting_page():
    shutil.copytree(ROOT / "tests" / "data" / "paddle_checkpoint", ".", dirs_exist_ok=True)
    as_in_paddle = """
x = tf.RaggedTensor.from_row_lengths(np.arange(21, dtype="float32").reshape(7, 3) / 10, [2, 5])
np.testing.assert_allclose(conv(x).values, np.load("outputs.npy"), atol=1e-5)
for name, weight in weights.items():
    np.testing.assert_array_equal(read_float32(f"params/{name}"), weight.ravel())
"""
    as_in_pytorch = """
module, x = modules[3].double(), torch.randn(16, 3, dtype=torch.float64)
for length in range(14, 19):
    like = tf.ragged.constant([[0] * length])
    found = codec.layers[3]([tf.RaggedTensor.from_tensor(x.T.numpy()[None]), like])
    np.testing.assert_allclose(found[0], module(x, output_size=[length]).tanh().T, atol=1e-5)
"""
    run_python("-c", code(DOCS / "porting.md") + as_in_paddle + as_in_pytorch)


@needs("tensorflow_serving")
@pytest.mark.slow
@pytest.mark.long
def test_the_serving_page(tmp_path):
    from tests.stand_in_server import Models, serving

    models = Models(tmp_path / "models")
    with serving(models) as (grpc, rest):
        page = code(DOCS / "serving.md").replace("localhost:8500", grpc)
        page = page.replace("localhost:8501", rest)
        assert "localhost" not in page
        run_python("-c", page)
    [reply] = models.warm_up("text")
    assert tf.make_ndarray(reply.outputs["output_0"]).shape == (2, 2)


@pytest.mark.slow
def test_the_quickstart():
    assert "same predictions" in run_python(ROOT / "examples" / "quickstart.py")


@each([page for page in PAGES if code(page, "sh")])
def test_commands_name_what_exists(page):
    commands = re.sub("#.*", "", code(page, "sh"))
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    for names in re.findall(r'"\.\[(.+?)\]"', commands):
        assert set(names.split(",")) <= set(extras)
    for module in re.findall(r"python -m (tests\S+)", commands):
        assert importlib.util.find_spec(module)
    for script, arguments in re.findall(r"python (\S+\.py)(.*)", commands):
        source = read(ROOT / script)
        for option in re.findall(r"--[\w-]+", arguments):
            assert f'"{option}"' in source


@each(PAGES)
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert set(re.findall(r"^ *```(.*)", read(page), re.M)[::2]) <= {"python", "sh", "text"}
    assert not re.search(r"^ +```", read(page), re.M)


@each(PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```", "", read(page), flags=re.S)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def reference_page(name):
    return name.rpartition(".")[0].partition(".")[2] or "index"


def test_the_reference_lists_every_public_name():
    """With the summary of its docstring, for those who read the pages without building them."""
    for name, x in public().items():
        defined = x.pretty if x is tfops.trees.Tree else x  # `Tree` names the package as its module
        source = os.path.relpath(inspect.getfile(inspect.unwrap(defined)), DOCS / "reference")
        line = f"| [`{x.__name__}`]({source}) | {x.__doc__.splitlines()[0]} |"
        assert line in read(DOCS / "reference" / f"{reference_page(name)}.md").splitlines()


@needs("mkdocs")
@pytest.mark.slow
def test_the_site_documents_every_public_name(tmp_path):
    helpers.run_python("-m", "mkdocs", "build", "-f", ROOT / "mkdocs.yml", "-d", tmp_path / "site")
    for name in public():
        page = tmp_path / "site" / "docs" / "reference" / f"{reference_page(name)}.html"
        assert f'id="{name}"' in read(page), name


def test_the_readme_has_every_layer_in_its_first_table():
    table = re.search(r"^\|.*?\n\n", read(ROOT / "README.md"), re.S | re.M)[0]
    assert sorted(re.findall("`(.+?)`", table)) == sorted(tfops.layers.__all__)


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\d.+)", read(ROOT / "CHANGELOG.md"), re.M)[1] == tfops.__version__
