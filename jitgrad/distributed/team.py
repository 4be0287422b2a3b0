"""The processes that train together, and what each can ask of the others."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from jitgrad.errors import BackendError, TraceError, error
from jitgrad.optim.ranges import require_count
from jitgrad.trace.scope import active

Value = TypeVar("Value")

# Where launchers put the number of ranks. Slurm's comes last, as mpiexec may itself run in one of its steps.
_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
_OTHER_SIGNS = "PMIX_RANK", "PMI_RANK", "PMI_PORT"


class Team:
    """A team of one. In a larger one, every rank must make the same calls in the same order."""

    rank, size = 0, 1

    def agree(self, claims: Sequence[str]) -> None:
        """Waits for all the ranks, and raises on each unless they make the same claims, such as "is saving"."""

    def gather(self, value: Value, *claims: str) -> list[Value]:
        """Each rank's value, once they agree."""
        return [value]

    def from_first(self, function: Callable[[], Value], *claims: str) -> Value:
        """Once the ranks agree, calls `function` on rank 0. All get its result, or its exception."""
        return function()

    def add(self, array: np.ndarray, total: np.ndarray) -> None:
        """Fills the vector `total`, which may be `array`, with the sum over the ranks. It follows an agreement."""
        total[...] = array

    def later(self, work: Callable[[], None]) -> None:
        """Runs `work`, which may call `agree` and `add`, in the background and in turn."""
        work()

    def wait(self) -> None:
        """Returns when all that was left for later is done, or raises what it raised."""

    def share(self, count: int, least: int = 1) -> tuple[slice, float]:
        """As the function `share`."""
        busy = max(1, min(self.size, count // least))
        place = self.rank if self.rank < busy else 0
        start, stop = count * place // busy, count * (place + 1) // busy
        return slice(start, stop), (stop - start) * self.size / count if self.rank < busy else 0.0


ALONE = Team()


@functools.cache
def current() -> Team:
    """The ranks that the launcher started. With none, MPI is not loaded."""
    launched = next((int(os.environ[name]) for name in _SIZES if name in os.environ), None)
    unknown = launched is None and any(name in os.environ for name in _OTHER_SIGNS)
    if (launched or 1) == 1 and not unknown and "mpi4py.MPI" not in sys.modules:
        return ALONE
    try:
        from jitgrad.distributed import mpi
    except (ImportError, RuntimeError) as failure:  # mpi4py raises the second if it finds no MPI library
        advice = "install jitgrad's `mpi` extra, and `mpich` if the system has no MPI"
        raise error(BackendError, f"this is one rank of an MPI job, but mpi4py fails ({failure}): {advice}") from None
    return mpi.joined(launched)


def require_untraced(name: str) -> None:
    if active.scope:
        raise error(TraceError, f"{name} cannot be called inside jit, grad or a tape: call it outside")


def rank() -> int:
    """This process's number, from 0. The first call of anything in `jitgrad.distributed` waits for all the ranks."""
    return current().rank


def size() -> int:
    """The number of ranks, which is 1 without `mpiexec`."""
    return current().size


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in order of rank. All must call it. `np.mean(gather(loss))` is the same on each."""
    require_untraced("gather")
    return current().gather(value, "is in gather")


def share(count: int, least: int = 1) -> tuple[slice, float]:
    """This rank's slice of a batch of `count` rows, and the weight by which to multiply its mean loss.

    Averaged over the ranks, the weighted gradients are those of the whole batch. If the rows are too few to give each
    rank `least`, the ranks left over get rank 0's rows with a weight of zero, since every rank must take every step.
    """
    return current().share(require_count("count", count), require_count("least", least))
