"""The memory of a program's stacks, which grows as steps are taken and is kept for the next call."""

import ctypes

import numpy as np

from jitgrad import limits
from jitgrad.backends.cpu import blocks

_FIRST_BYTES = 64 << 10
_GROW = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class _Memory:
    def __init__(self) -> None:
        self.block, self._records = np.zeros(len(blocks.Heap._fields), np.int64), np.empty(0, np.uint8)
        self.failure: BaseException | None = None

    def grow(self, needed: int) -> int:
        """Native code calls this, so what it raises has to wait until that has stopped."""
        size = max(needed, _FIRST_BYTES, len(self._records) * 3 // 2)
        try:
            with limits.allocating("keeping the steps of a while loop for its gradient", size, len(self._records)):
                self._records.resize(size, refcheck=False)
        except BaseException as failure:
            self.failure = failure
        finally:
            self.block[:2] = self._records.ctypes.data, len(self._records)
        return 0


class Heap:
    """`block` is the address of a `blocks.Heap`."""

    def __init__(self, kept: blocks.Words) -> None:
        self._memory = _Memory()
        self._grow = _GROW(self._memory.grow)
        self._memory.block[:] = blocks.Heap(grow=ctypes.cast(self._grow, ctypes.c_void_p).value or 0)
        self.block = kept.data(self._memory.block)

    def failure(self) -> BaseException:
        """Why it did not grow. With no record of that, an interrupt came before it could try."""
        failure, self._memory.failure = self._memory.failure, None
        return failure or KeyboardInterrupt()
