"""Stands in for `driver` under NUMBA_ENABLE_CUDASIM=1: memory is the host's, and kernels run one by one, slowly.

It is as unkind as a GPU may be: new memory is not zero, and a task runs as early as its graph's edges allow.
"""

import ctypes
import graphlib
from collections.abc import Callable, Sequence

import numpy as np
from numba import cuda

from jitgrad.backends.cuda.launch import Launch, Task
from jitgrad.backends.cuda.native.kernels import function_of

_STALE = 0xFF  # as a float it is NaN, and as an integer -1


def _latest_first(tasks: Sequence[Task]) -> list[Task]:
    """An order that keeps the edges, and otherwise reverses that of the program."""
    sorter = graphlib.TopologicalSorter({i: task.after for i, task in enumerate(tasks)})
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()])
        order.append(tasks[ready[-1]])
        sorter.done(ready.pop())
    return order


class Memory:
    """An array on the host, at whose address kernels read and write."""

    def __init__(self, nbytes: int) -> None:
        self.array = np.full(nbytes, _STALE, np.uint8)
        self.address = self.array.ctypes.data


class Driver:
    """What the backend uses of `driver.Driver`, apart from other libraries' arrays and streams."""

    number, has_peers, largest_cluster = 0, False, 1
    description = "Numba's simulator"
    allocate, copy = Memory, staticmethod(ctypes.memmove)

    def enter(self) -> None:
        """Every thread can reach the host's memory."""

    def synchronize(self) -> None:
        """All work is done by the time that its call returns."""

    def pin(self, nbytes: int) -> tuple[Memory, np.ndarray]:
        memory = Memory(nbytes)
        memory.array[...] = 0
        return memory, memory.array

    def graph(self, tasks: Sequence[Task]) -> Callable[[], None]:
        launches = [task.work for task in _latest_first(tasks) if isinstance(task.work, Launch)]
        if len(launches) < len(tasks):
            raise NotImplementedError("the simulator cannot stand in for cuBLAS or cuSOLVER")
        kernels = [cuda.jit(function_of(launch.kernel.source)) for launch in launches]

        def run() -> None:
            for kernel, launch in zip(kernels, launches):
                kernel[launch.blocks, launch.threads](*launch.arguments)

        return run
