"""Runs a function of a test module in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jitgrad

TIMEOUT = 1200  # only a hang takes this long, even on a slow and busy machine

_FOLDERS = Path(__file__).parent, Path(jitgrad.__file__).parents[1]


def settings(**changes):
    """The environment of a child process."""
    path = os.pathsep.join(filter(None, [*map(str, _FOLDERS), os.environ.get("PYTHONPATH")]))
    result = {**os.environ, "PYTHONPATH": path} | {name: str(value) for name, value in changes.items()}
    result.pop("PYTHONDONTWRITEBYTECODE", None)  # or else each of a hundred processes parses the package anew
    return result


def calling(function, *args):
    """Python's arguments for a process that makes this call."""
    path, name = function.__code__.co_filename, function.__name__
    return "-c", f"import backends.cuda.polling, runpy; runpy.run_path({path!r})[{name!r}](*{args!r})"


def python(*arguments, **environment):
    command = [sys.executable, "-X", "faulthandler", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=settings(**environment), text=True, **pipes)


def outcome(process):
    """Its exit status, output and errors. It must end by itself."""
    try:
        output, errors = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    return process.returncode, output, errors


def start(function, *args, **environment):
    return python(*calling(function, *args), **environment)


def finish(process):
    """What the process printed. It must end well."""
    status, output, errors = outcome(process)
    assert status == 0, f"exit status {status}\n{output}{errors}"
    return output.strip()


def isolated(function, *args, **environment):
    return finish(start(function, *args, **environment))


def simulated(function, *args):
    """As `isolated`, with Numba's simulator in place of a GPU."""
    pytest.importorskip("numba_cuda")
    return isolated(function, *args, NUMBA_ENABLE_CUDASIM=1)
