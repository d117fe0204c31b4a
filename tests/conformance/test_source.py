"""Rules for the source that import-linter, which keeps the folders apart, can't see."""

import ast
import re
import sys

import keras
import pytest

from tests.helpers import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted((ROOT / "tfops").rglob("*.py"))
}


def outside_names(source):
    """The dotted name of everything that `source` imports, or reaches through an import."""
    nodes, bound, names = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                names.add(name)
                if alias.asname or hasattr(node, "module"):
                    bound[alias.asname or alias.name] = name
                else:
                    bound[name.split(".")[0]] = name.split(".")[0]
    for node in nodes:
        parts = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts], node.value
        if parts and isinstance(node, ast.Name) and node.id in bound:
            names.add(".".join([bound[node.id], *parts]))
    return names


def forbidden(source):
    def allowed(package, *parts):
        if package not in ("tensorflow", "keras", "numpy"):
            return package == "tfops" or package in sys.stdlib_module_names
        private = parts[:1] in (("src",), ("python",), ("core",), ("compiler",), ("keras",))
        return not private and not any(part.startswith("_") for part in parts)

    return sorted(name for name in outside_names(source) if not allowed(*name.split(".")))


@pytest.mark.parametrize(
    "source",
    [
        "from keras import src",
        "import keras.src.backend",
        "from tensorflow import python as p",
        "import tensorflow as tf; tf.__internal__.tracking",
        "import tensorflow as flow; flow.python.ops",
        "from keras import layers; layers.Layer._flatten_layers",
        "from tensorflow import keras",
        "import tensorflow.keras.src",
        "import scipy",
    ],
)
def test_the_check_can_fail(source):
    assert forbidden(source)


def test_only_the_public_api_of_the_declared_dependencies():
    found = {path: names for path, source in SOURCES.items() if (names := forbidden(source))}
    assert found.keys() == {"tfops/_core/private.py"}, found


def test_only_the_core_and_jit_compile_or_attach_a_gradient():
    def wiring(source):
        keywords = {x.arg for x in ast.walk(ast.parse(source)) if isinstance(x, ast.keyword)}
        return "jit_compile" in keywords or "tensorflow.custom_gradient" in outside_names(source)

    found = [path for path, source in SOURCES.items() if wiring(source)]
    assert found == [
        f"tfops/{x}.py" for x in ("_core/kernel", "_core/op", "_core/private", "_jit/function")
    ]


def test_outside_the_core_only_a_design_function_looks_at_the_mode():
    readers = {
        node.name
        for path, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and not path.startswith("tfops/_core/")
        if "mode.current()" in ast.unparse(node)
    }
    assert readers == {"design"}


def test_only_one_file_touches_the_private_attributes_of_keras():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile()
    theirs = {name for x in (model, model.layers[0]) for name in dir(x)}
    theirs |= {"_keras_history", "_keras_mask", "_keras_logits"}

    def touched(source):
        nodes = list(ast.walk(ast.parse(source)))
        names = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
        names |= {x.value for x in nodes if isinstance(x, ast.Constant)}
        return {x for x in names & theirs if re.match("_[a-z]", x)}

    found = {path: names for path, source in SOURCES.items() if (names := touched(source))}
    assert found.keys() == {"tfops/_keras/private.py"}, found
