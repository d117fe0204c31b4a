"""Running a script in a process in which TensorFlow has been imported, and has done nothing yet.

Importing takes longer than most of the scripts do, so they are all forked from one server.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["keras"])


def run_forked(script, *arguments, **environment):
    """Returns what the script printed, once it has succeeded. As for Python, it may be "-c"."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("out", "err")]
        job = (list(map(str, (script, *arguments))), {**os.environ, **environment}, logs)
        process = _SERVER.Process(target=_run, args=job)
        process.start()
        process.join(600)
        process.kill()
        printed, errors = (log.read_text() for log in logs)
    assert process.exitcode == 0, printed[-2000:] + errors[-4000:]
    return printed


def _run(arguments, environment, logs):
    os.environ.update(environment)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = arguments
    if arguments[0] == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    else:
        runpy.run_path(arguments[0], run_name="__main__")
