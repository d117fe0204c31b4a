"""An earlier commit's tfops, importable beside this one, so that both are timed in one run."""

import functools
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

COMMIT = "274421a"  # version 0.1.0
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def load() -> ModuleType:
    """The package as `tfops_release`. It is read from git, so the clone must not be shallow."""

    def git(*arguments: str) -> str:
        root = Path(__file__).parents[1]
        return subprocess.check_output(["git", *arguments], cwd=root, encoding="utf-8")

    for name in git("ls-tree", "-r", "--name-only", COMMIT, "tfops").splitlines():
        path = Path(_FOLDER.name, name.replace("tfops", "tfops_release"))
        path.parent.mkdir(parents=True, exist_ok=True)
        source = git("show", f"{COMMIT}:{name}").replace("tfops", "tfops_release")
        path.write_text(source, encoding="utf-8")
    sys.path.append(_FOLDER.name)
    return importlib.import_module("tfops_release")
