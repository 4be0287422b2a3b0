"""Runs a function of a test module on real ranks of this machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from isolation import TIMEOUT, calling, settings


def launch(ranks, *arguments, **environment):
    """The exit status and all the output of `mpiexec -n ranks python arguments`."""
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        pytest.skip("no mpiexec: pip install mpich")
    variables = settings(PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe", **environment)  # for Open MPI
    variables.pop("JITGRAD_NUM_THREADS", None)
    command = [mpiexec, "-n", str(ranks), sys.executable, *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=variables, text=True, **streams) as job:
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
    return launch(ranks, *calling(function, *args), **environment)


def succeed(ranks, function, *args, **environment):
    status, output = attempt(ranks, function, *args, **environment)
    assert status == 0, output
    return output
