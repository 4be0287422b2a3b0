"""What a rank knows of its job without MPI, and how it keeps the others from waiting for it in vain."""

import contextlib
import faulthandler
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from jitgrad.errors import error

# Where launchers put the number of ranks. Slurm's comes last, as mpiexec may itself run in one of its steps.
_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
_RANK_VARIABLES = "PMIX_RANK", "PMI_RANK", "PMI_PORT"
_START_SECONDS = 1800
_FLUSH_SECONDS = 0.2  # for the launcher to pass on a message before it ends the job


def world_size() -> int | None:
    """The number of ranks that a launcher started, or None if it does not say."""
    sizes = [int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()]
    if sizes:
        return sizes[0]
    return None if any(name in os.environ for name in _RANK_VARIABLES) else 1


def announce_end(reason: str) -> None:
    """Tells the user why the job is about to end."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a stream may be closed, or None
        sys.stderr.write(f"jitgrad: ending the job, as {reason}\n")
        sys.stderr.flush()
        sys.stdout.flush()
    time.sleep(_FLUSH_SECONDS)


def _terminate(failure: str) -> None:
    """Until MPI has started, MPICH's launcher heeds a signal but not an exit status."""
    announce_end(f"a rank raised {failure}")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


class _ExceptHook:
    """Prints an uncaught exception as before, and then ends the job. The newest hook decides how."""

    newest: "_ExceptHook"

    def __init__(self, end: Callable[[str], None]) -> None:
        self._end, self._earlier, self._process = end, sys.excepthook, os.getpid()

    def __call__(self, kind: type[BaseException], failure: BaseException, traceback: Any) -> None:
        try:
            self._earlier(kind, failure, traceback)
        finally:
            if self is _ExceptHook.newest and os.getpid() == self._process and not hasattr(sys, "ps1"):
                self._end(f"{kind.__name__}: {failure}")


def end_job_on_exception(end: Callable[[str], None] = _terminate) -> None:
    """From now on, an uncaught exception is printed and then given to `end`."""
    sys.excepthook = _ExceptHook.newest = _ExceptHook(end)


@contextlib.contextmanager
def start_timeout() -> Iterator[None]:
    """MPI waits for ever, holding the GIL, for a rank that has exited unseen. Only a native watchdog can end that."""
    setting = os.environ.get("JITGRAD_MPI_START_SECONDS", str(_START_SECONDS))
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(setting)
    if not 0 < seconds < math.inf:
        raise error(ValueError, f"JITGRAD_MPI_START_SECONDS must be a positive number, not {setting!r}")
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
