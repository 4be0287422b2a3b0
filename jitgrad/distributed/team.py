"""Finds the ranks that a launcher started, and what a user can ask of them."""

import functools
import sys
from typing import Any

from jitgrad.distributed import launcher
from jitgrad.errors import BackendError, error
from jitgrad.optim.ranges import require_count
from jitgrad.saving.state import require_untraced
from jitgrad.training.team import ALONE, Team


def _wait_for_all_ranks_to_start() -> Team:
    """Its name is what the traceback of a timeout shows."""
    try:
        from jitgrad.distributed import mpi
    except (ImportError, RuntimeError) as failure:  # mpi4py raises the second if it finds no MPI library
        advice = "install jitgrad's `mpi` extra, and `mpich` if the system has no MPI"
        raise error(BackendError, f"this is one rank of an MPI job, but mpi4py fails ({failure}): {advice}") from None
    return mpi.joined()


@functools.cache
def current() -> Team:
    """The ranks that the launcher started. With none, MPI is not loaded."""
    if launcher.started() == 1 and "mpi4py.MPI" not in sys.modules:
        return ALONE
    with launcher.start_limit():
        return _wait_for_all_ranks_to_start()


if launcher.started() != 1:  # a rank may well fail before it first needs the others, as in reading its data
    launcher.end_job_on_exception()


def rank() -> int:
    """This process's number, from 0. The first call of anything in `jitgrad.distributed` waits for all the ranks."""
    return current().rank


def size() -> int:
    """The number of ranks, which is 1 without `mpiexec`."""
    return current().size


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in order of rank. All must call it. `np.mean(gather(loss))` is the same on each."""
    require_untraced("gather cannot be called")
    return current().gather(value, "is in gather")


def share(count: int, least: int = 1) -> tuple[slice, float]:
    """This rank's slice of a batch of `count` rows, and the weight by which to multiply its mean loss.

    Averaged over the ranks, the weighted gradients are those of the whole batch. If the rows are too few to give each
    rank `least`, the ranks left over get rank 0's rows with a weight of zero, since every rank must take every step.
    """
    return current().share(require_count("count", count), require_count("least", least))
