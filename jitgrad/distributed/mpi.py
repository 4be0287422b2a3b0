"""A process group of MPI ranks.

MPI pairs collective calls by their order alone, so ranks that differ would hang or mix unrelated data. Each exchange
therefore starts with an agreement: one small all-reduce of a checksum of what the rank is about to do. A rank that
exits makes one too, so nobody is left waiting for it.
"""

import atexit
import collections
import itertools
import os
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from jitgrad import system
from jitgrad.backends.cpu import pool
from jitgrad.compiled import settings
from jitgrad.distributed import launcher, state, streams
from jitgrad.errors import BackendError, error
from jitgrad.limits import core_quota
from jitgrad.trace.variable import Variable
from jitgrad.training.process_group import SINGLE_PROCESS, ProcessGroup, Value

_THREAD = "jitgrad-mpi"
_LONGEST_MESSAGE = 1 << 28  # elements; MPI before version 4 counts in 32 bits
_SPIN_SECONDS, _SLEEP_SECONDS = 0.02, 0.0005  # a rank that waits for long, as for a compile, gives up its core


class MPIProcessGroup(ProcessGroup):
    """All the processes of the job."""

    def __init__(self) -> None:
        self._communicator = pkl5.Intracomm(MPI.COMM_WORLD.Dup())  # the user's own messages never meet ours
        self.rank, self.size = self._communicator.rank, self._communicator.size
        self._checksums, self._largest = np.zeros(2, np.int64), np.zeros(2, np.int64)
        self._background = ThreadPoolExecutor(1, _THREAD)
        self._last: Future[None] | None = None  # of the work in the background
        self._process = os.getpid()
        launcher.end_job_on_exception(self._on_exception)
        atexit.register(self._on_exit)
        self._share_cores()

    def _share_cores(self) -> None:
        """A core counts in equal parts for the ranks that may run on it. A number that the user chose stays."""
        cores = system.usable_cores()
        machine = self._communicator.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(machine, MPI.Intracomm)
        users = collections.Counter(itertools.chain(*machine.allgather(cores)))
        own = min(sum(1 / users[core] for core in cores), core_quota() / machine.size)
        machine.Free()
        if settings.get_num_threads() == pool.thread_count() and not os.environ.get("JITGRAD_NUM_THREADS"):
            settings.set_num_threads(max(1, int(own + 1e-9)))

    def _on_exception(self, failure: str) -> None:
        _abort(f"rank {self.rank} of {self.size} raised {failure}")

    def _on_exit(self) -> None:
        if os.getpid() == self._process and not MPI.Is_finalized():
            try:
                self.agree(["has exited"])
            except BaseException as failure:
                _abort(str(failure).partition("\n")[0] or repr(failure))

    def agree(self, claims: Sequence[str]) -> None:
        if self._last and not threading.current_thread().name.startswith(_THREAD):
            self.wait()  # a step that failed may have left work behind
        checksum = zlib.crc32("\n".join(claims).encode(errors="replace"))
        self._checksums[0], self._checksums[1] = checksum, -checksum
        request, start = self._communicator.Iallreduce(self._checksums, self._largest, MPI.MAX), time.monotonic()
        while not request.Test():
            if time.monotonic() - start > _SPIN_SECONDS:
                time.sleep(_SLEEP_SECONDS)
            else:
                system.yield_core()
        if self._largest[0] != -self._largest[1]:
            rows = itertools.zip_longest(*self._communicator.allgather(list(claims)), fillvalue="has no more")
            row = next(row for row in rows if len(set(row)) > 1)
            other = next(i for i, claim in enumerate(row) if claim != row[0])
            raise error(RuntimeError, f"the ranks differ: rank 0 {row[0]}, but rank {other} {row[other]}")

    def gather(self, value: Value, *claims: str) -> list[Value]:
        self.agree(claims)
        return self._communicator.allgather(value)

    def run_on_root(self, function: Callable[[], Value], *claims: str) -> Value:
        self.agree(claims)
        value, failure = None, None
        if self.rank == 0:
            try:
                value = function()
            except Exception as caught:
                failure = caught
        self.agree(claims)  # unlike a broadcast, this waits without spinning
        value, copy = self._communicator.bcast((value, failure and _picklable(failure)))
        if copy is not None:
            raise failure or copy
        return value

    def all_reduce(self, array: np.ndarray, total: np.ndarray) -> None:
        for start in range(0, len(total), _LONGEST_MESSAGE):
            part = slice(start, start + _LONGEST_MESSAGE)
            self._communicator.Allreduce(MPI.IN_PLACE if array is total else array[part], total[part])

    def submit(self, work: Callable[[], None]) -> None:
        """A thread makes progress while kernels run, which MPI's own nonblocking calls need not."""
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            return work()
        earlier = self._last

        def in_turn() -> None:
            if earlier:
                earlier.result()  # after a disagreement nothing more is sent
            work()

        self._last = self._background.submit(in_turn)

    def wait(self) -> None:
        if last := self._last:
            last.exception()  # an interrupt here leaves the work on record
            self._last = None
            last.result()

    def broadcast_variables(self, variables: Iterable[Variable]) -> list[Variable]:
        return state.broadcast_variables(self, variables)

    def split_streams(self) -> None:
        streams.split(self)

    def save(self, path: str | os.PathLike[str], values: Any) -> None:
        state.write(self, path, values)

    def load(self, path: str | os.PathLike[str]) -> Any:
        return state.read(self, path)


def _abort(reason: str) -> None:
    if not MPI.Is_finalized():
        launcher.announce_end(reason)
        MPI.COMM_WORLD.Abort(1)


def _picklable(failure: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(failure))
    except Exception:
        return RuntimeError(f"rank 0 raised {failure!r}")


def process_group() -> ProcessGroup:
    """The ranks of this job, once MPI has started."""
    launched = launcher.world_size()
    if not MPI.Is_initialized():
        raise error(BackendError, "mpi4py was told not to start MPI: call MPI.Init_thread() first")
    if MPI.COMM_WORLD.size == 1 and (launched or 1) > 1:
        advice = f"use the launcher that comes with mpi4py's library, {MPI.get_vendor()[0]}"
        raise error(BackendError, f"{launched} ranks were started, but MPI sees only this one: {advice}")
    return MPIProcessGroup() if MPI.COMM_WORLD.size > 1 else SINGLE_PROCESS
