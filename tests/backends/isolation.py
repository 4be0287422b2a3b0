"""Runs a function of a test module in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import jitgrad

_FOLDERS = Path(__file__).parents[1], Path(jitgrad.__file__).parents[1]


def start(function, *args, **environment):
    call = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}](*{args!r})"
    settings = {**os.environ, "PYTHONPATH": os.pathsep.join([*map(str, _FOLDERS), os.environ.get("PYTHONPATH", "")])}
    settings |= {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-X", "faulthandler", "-c", call]
    return subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """What the process printed. It must end well, and by itself."""
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}{errors}"
    return output.strip()


def isolated(function, *args, **environment):
    return finish(start(function, *args, **environment))
