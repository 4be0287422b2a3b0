"""The memory that the traces of one function work in, and the lock by which they take turns at it."""

import functools

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.trace.storage import aligned_empty


class Workspace:
    """One arena, as large as the largest trace needs. When it moves, each trace follows at its next call."""

    def __init__(self) -> None:
        self._kept, self._words = blocks.Words(), np.zeros(blocks.WORKSPACE_WORDS, np.int64)
        self.address = self._kept.data(self._words)
        self._cell = np.empty(1, object)  # so that one store replaces the arena for Python and native code alike
        self._words[blocks.ARENA] = self._kept.data(self._cell)
        self.filled = 0  # the bytes of the arena that the system is known to have supplied

    @functools.cached_property
    def scratch(self) -> int:
        return self._kept.room(blocks.SCRATCH_BYTES)

    def reserve(self, nbytes: int, grows: bool = False) -> None:
        """One that `grows` gets spare room. A call that is under way holds the old arena, and ends there."""
        if self._cell[0] is None or nbytes > self._cell[0].nbytes:
            room = aligned_empty((nbytes + grows * nbytes // 4,), np.dtype(np.uint8), is_filled=True)
            self.filled, self._cell[0] = 0, room
