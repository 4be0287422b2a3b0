"""The worker threads: Python threads that spend their lives inside native code, without the GIL."""

import atexit
import contextlib
import ctypes
import os
import threading

import numpy as np

from jitgrad import system
from jitgrad.backends.cpu import blocks, loader
from jitgrad.limits import core_quota
from jitgrad.trace.storage import aligned_empty

MOST_THREADS = 1024  # the queues never move, as programs hold their address

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def thread_count() -> int:
    """The threads that JITGRAD_NUM_THREADS asks for, or else the cores that this process may use."""
    if setting := os.environ.get("JITGRAD_NUM_THREADS"):
        if not setting.isdecimal() or not int(setting):
            raise ValueError(f"JITGRAD_NUM_THREADS must be a positive whole number, not {setting!r}")
        return min(int(setting), MOST_THREADS)
    return max(1, int(min(len(system.usable_cores()), core_quota(), MOST_THREADS)))


class Pool:
    """Lives as long as the process. Threads start when a program first has work for them."""

    def __init__(self) -> None:
        self.limit = thread_count()  # for the programs that are planned from now on
        self._kept = blocks.Words()
        words = aligned_empty((MOST_THREADS + 1, blocks.WORK_QUEUE_BYTES // blocks.WORD), np.dtype(np.int64))
        self.address = self._kept.data(words)
        self._words, self._state = words, words[0]
        self._state[blocks.GENERATION] = 0
        self._reset()
        system.at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    def _reset(self) -> None:
        """A forked child has no workers, and a new generation frees the locks that other threads held."""
        generation = self._state[blocks.GENERATION] + 1
        self._words[...] = 0
        self._state[blocks.GENERATION], self._state[blocks.SIZE] = generation, 1
        self._threads: list[tuple[threading.Thread, np.ndarray]] = []  # each with its queue
        self._lock = threading.Lock()

    def grow(self, size: int) -> None:
        with self._lock:
            for number in range(self._state[blocks.SIZE], size):
                queue = self._words[1 + number]
                queue[blocks.SCRATCH] = self._kept.room(blocks.SCRATCH_BYTES)
                queue[blocks.SEMAPHORE] = semaphore = _new_lock()
                _acquire(semaphore, 0)
                work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(loader.load("worker"))
                thread = threading.Thread(target=work, args=(self.address, number), name="jitgrad", daemon=True)
                with contextlib.suppress(RuntimeError):  # the tasks of a thread that cannot start go to the others
                    thread.start()
                self._threads.append((thread, queue))
                self._state[blocks.SIZE] = number + 1

    def _stop(self) -> None:
        """No worker may still be spinning when the interpreter frees its code."""
        self._state[blocks.STOPPING] = 1
        for thread, queue in self._threads:
            while thread.is_alive() and not queue[blocks.ASLEEP]:
                thread.join(0.001)


shared = Pool()
