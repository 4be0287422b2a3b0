"""Runs a function of a test module on real ranks of this machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jitgrad

TIMEOUT = 120  # only a hang takes this long

_FOLDERS = Path(__file__).parents[1], Path(jitgrad.__file__).parents[1]


def launch(ranks, *arguments, **environment):
    """The exit status and all the output of `mpiexec -n ranks python arguments`."""
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        pytest.skip("no mpiexec: pip install mpich")
    settings = {name: value for name, value in os.environ.items() if name != "JITGRAD_NUM_THREADS"}
    settings |= {"PYTHONPATH": os.pathsep.join(map(str, _FOLDERS)), "OPENBLAS_NUM_THREADS": "1"}
    settings |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe", **environment}  # for Open MPI
    command = [mpiexec, "-n", str(ranks), sys.executable, *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=settings, text=True, **streams) as job:
        try:
            output = job.communicate(timeout=TIMEOUT)[0]
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGTERM)  # the launcher passes it on to the ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(10)
            job.kill()
            pytest.fail("the job hung")
    return job.returncode, output


def attempt(ranks, function, *args, **environment):
    call = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}](*{args!r})"
    return launch(ranks, "-c", call, **environment)


def succeed(ranks, function, *args, **environment):
    status, output = attempt(ranks, function, *args, **environment)
    assert status == 0, output
    return output
