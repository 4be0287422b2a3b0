"""Finds the ranks that a launcher started."""

import functools
import sys

from jitgrad.distributed import launcher
from jitgrad.errors import BackendError, error
from jitgrad.training.process_group import SINGLE_PROCESS, ProcessGroup


def _wait_for_all_ranks_to_start() -> ProcessGroup:
    """Its name is what the traceback of a timeout shows."""
    try:
        from jitgrad.distributed import mpi
    except (ImportError, RuntimeError) as failure:  # mpi4py raises the second if it finds no MPI library
        advice = "install jitgrad's `mpi` extra, and `mpich` if the system has no MPI"
        raise error(BackendError, f"this is one rank of an MPI job, but mpi4py fails ({failure}): {advice}") from None
    return mpi.process_group()


@functools.cache
def current() -> ProcessGroup:
    """The ranks that the launcher started. With none, MPI is not loaded."""
    if launcher.world_size() == 1 and "mpi4py.MPI" not in sys.modules:
        return SINGLE_PROCESS
    with launcher.start_timeout():
        return _wait_for_all_ranks_to_start()


if launcher.world_size() != 1:  # a rank may well fail before it first needs the others, as in reading its data
    launcher.end_job_on_exception()
