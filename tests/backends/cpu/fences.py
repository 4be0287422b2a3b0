"""Puts memory against pages that no code may touch, so that an access past an edge faults."""

import ctypes
import mmap
from unittest import mock

import numpy as np

from jitgrad.backends import cpu, interface
from jitgrad.backends.cpu import blocks, executable, kernels, loader, loops, pool, workspace
from jitgrad.trace import storage

SIDES = "start", "end"


def fenced(array, side):
    """A copy that starts, or ends, against a guard page."""
    array, page = np.asarray(array), mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for fence in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page + (inner - array.nbytes if side == "end" else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def fence_everything(side):
    """From now on, in this process, each array of the CPU backend has guard pages of its own: arguments, Variables,
    results, every temporary, work memory and tables of offsets. Fresh memory is full of NaNs."""

    def empty(shape, dtype):
        return (
            fenced(np.full(np.prod(shape, dtype=int) * dtype.itemsize, 255, np.uint8), side).view(dtype).reshape(shape)
        )

    class Planner(kernels.Planner):
        def plan(self, instruction):
            def data(array):
                return blocks.Words.data(self._kept, fenced(array, side) if array.dtype == np.int64 else array)

            with mock.patch.object(self._kept, "data", data):
                return super().plan(instruction)

    class Executable(executable.Executable):
        def __init__(self, program, shared=None):
            own = workspace.Workspace()
            own.reserve(program.arena_bytes)
            self.temporaries = {x: empty(x.shape, x.dtype) for x in program.of_kind("temporary")}
            for buffer, memory in self.temporaries.items():
                buffer.offset = memory.ctypes.data - own._cell[0].ctypes.data
            with mock.patch.object(kernels, "Planner", Planner):
                super().__init__(program, own)

        def run(self, *arguments):
            results = [empty(x.shape, x.dtype) for x in self.program.of_kind("result")]
            arrays = [*(fenced(x, side) for x in arguments), *results]
            addresses, block = np.array([*(x.ctypes.data for x in arrays), 0]), self.direct_call()
            direct = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(loader.load("direct"))
            assert direct(*block, addresses.ctypes.data, len(arrays)) == 0
            return [x.copy()[()] for x in results]

        fast_path = interface.Executable.fast_path

    cpu.Executable = Executable
    for module in (blocks, loops, pool, storage, workspace):
        module.aligned_empty = empty
