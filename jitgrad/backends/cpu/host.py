"""Routines that run in Python. The runner stops at one as it does at a failed check, and then goes on."""

import ctypes
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.lower.program import Routine

_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(1)  # all of it, as a buffer for each size is slow to make


def stop_for(routine: Routine) -> blocks.Test:
    """The test that stops the runner if the routine is due."""
    due = routine.inputs[0]
    return blocks.Test(due.memory.number, due.offset)


class HostCall:
    """Calls the routine's function on views of the program's own memory. `slots` is the table of addresses."""

    def __init__(self, routine: Routine, slots: int, charge: Callable[[int], None], kept: blocks.Words) -> None:
        self._run, self._charge = routine.options["function"].run, charge
        operands = list(zip(routine.accesses, [*routine.shapes, *routine.made]))[1:]
        self._slots = [ctypes.c_int64.from_address(slots + blocks.WORD * x.memory.number) for x, _ in operands]
        # Each operand's offset and shape. As words of the table they follow the sizes.
        self._words = kept.array(word for x, shape in operands for word in (x.offset * x.itemsize, *shape))
        starts = itertools.accumulate((1 + len(shape) for _, shape in operands), initial=0)
        self._layouts = [(*ends, x.memory.dtype) for ends, (x, _) in zip(itertools.pairwise(starts), operands)]
        self._seen: object = None
        self._views: list[np.ndarray] = []

    def __call__(self) -> None:
        addresses, words = seen = [slot.value for slot in self._slots], self._words.tolist()
        if seen != self._seen:
            self._views = [
                np.ndarray(words[start + 1 : stop], dtype, _MEMORY, address + words[start] - 1)
                for address, (start, stop, dtype) in zip(addresses, self._layouts)
            ]
            self._seen = seen
        began = time.perf_counter_ns()
        self._run(*self._views)
        self._charge(time.perf_counter_ns() - began)
