"""Routines that run in Python. The runner stops at one as it does at a failed check, and then goes on."""

import ctypes
import math
import time
from collections.abc import Callable

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.graph.node import Shape
from jitgrad.lower.program import Access, Routine


def stop_for(routine: Routine) -> blocks.Test:
    """The test that stops the runner if the routine is due."""
    due = routine.inputs[0]
    return blocks.Test(due.memory.number, due.offset)


class HostCall:
    """Calls the routine's function on views of the program's own memory. `slots` is the table of addresses."""

    def __init__(self, routine: Routine, slots: int, charge: Callable[[int], None]) -> None:
        self._run, self._charge = routine.options["function"].run, charge
        self._operands = list(zip(routine.accesses, [*routine.shapes, *routine.made]))[1:]
        numbers = [access.memory.number for access, _ in self._operands]
        self._slots = [ctypes.c_int64.from_address(slots + blocks.WORD * number) for number in numbers]
        self._addresses: list[int] = []
        self._views: list[np.ndarray] = []

    def __call__(self) -> None:
        addresses = [slot.value for slot in self._slots]
        if addresses != self._addresses:
            self._views = [_view(address, *operand) for address, operand in zip(addresses, self._operands)]
            self._addresses = addresses
        start = time.perf_counter_ns()
        self._run(*self._views)
        self._charge(time.perf_counter_ns() - start)


def _view(address: int, access: Access, shape: Shape) -> np.ndarray:
    start, nbytes = address + access.offset * access.itemsize, math.prod(shape) * access.itemsize
    memory = (ctypes.c_char * nbytes).from_address(start)
    return np.frombuffer(memoryview(memory), access.memory.dtype).reshape(shape)
