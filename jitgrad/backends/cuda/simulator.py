"""Stands in for `driver` under NUMBA_ENABLE_CUDASIM=1: memory is the host's, and kernels run one by one, slowly."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from numba import cuda

from jitgrad.backends.cuda.launch import Launch, Task
from jitgrad.backends.cuda.native.kernels import function_of


class Memory:
    def __init__(self, nbytes: int) -> None:
        self.array = np.zeros(nbytes, np.uint8)
        self.address = self.array.ctypes.data


class Driver:
    number, has_peers, largest_cluster = 0, False, 1
    description = "Numba's simulator"
    allocate, copy = Memory, staticmethod(ctypes.memmove)

    def enter(self) -> None:
        """Every thread can reach the host's memory."""

    def synchronize(self) -> None:
        """All work is done by the time that its call returns."""

    def pin(self, nbytes: int) -> tuple[Memory, np.ndarray]:
        memory = Memory(nbytes)
        return memory, memory.array

    def graph(self, tasks: Sequence[Task]) -> Callable[[], None]:
        launches = [task.work for task in tasks if isinstance(task.work, Launch)]
        if len(launches) < len(tasks):
            raise NotImplementedError("the simulator cannot stand in for cuBLAS or cuSOLVER")
        kernels = [cuda.jit(function_of(launch.kernel.source)) for launch in launches]

        def run() -> None:
            for kernel, launch in zip(kernels, launches):
                kernel[launch.blocks, launch.threads](*launch.arguments)

        return run
