"""`run.py [--save] [NOTEBOOK...]`: execute the notebooks. Set TFOPS_QUICK=1 to shorten them."""

import argparse
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook, and drop what TensorFlow logs to stderr."""
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=NOTEBOOKS)
    parser.add_argument("--save", action="store_true", help="keep the outputs in the notebooks")
    arguments = parser.parse_args()
    for path in arguments.paths:
        print("Running", path.name, flush=True)
        result = execute(path)
        if arguments.save:
            nbformat.write(result, path)
