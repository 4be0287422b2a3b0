"""Puts memory against pages that no code may touch, so that an access past an edge faults."""

import ctypes
import functools
import mmap
from unittest import mock

import numpy as np
from systems import forbid

from jitgrad.backends import cpu
from jitgrad.backends.cpu import blocks, executable, kernels, loader, loops, pool, workspace
from jitgrad.graph.symbolic import derived
from jitgrad.trace import storage

SIDES = "start", "end"
PLAN_ROUTINE = kernels.plan_routine


def fenced(array, side):
    """A copy that starts, or ends, against a guard page."""
    array, page = np.asarray(array), mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for fence in (0, page + inner):
        forbid(memory.ctypes.data + fence, page)
    start = page + (inner - array.nbytes if side == "end" else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def fence_everything(side, resizes=False):
    """From now on, in this process, each array of the CPU backend has guard pages of its own: arguments, Variables,
    results, every temporary, work memory and tables of offsets. Fresh memory is full of NaNs.

    If it `resizes`, a program with symbols runs twice on each call, so it must not write to a Variable.
    """

    def empty(shape, dtype, is_filled=False):
        return (
            fenced(np.full(np.prod(shape, dtype=int) * dtype.itemsize, 255, np.uint8), side).view(dtype).reshape(shape)
        )

    def with_fenced_tables(plan, words_of):
        def planned(*args):
            kept = words_of(*args)

            def data(array):
                is_table = type(array) is np.ndarray and array.dtype == np.int64
                return type(kept).data(kept, fenced(array, side) if is_table and not resizes else array)

            with mock.patch.object(kept, "data", data):
                return plan(*args)

        return planned

    class Planner(kernels.Planner):
        plan = with_fenced_tables(kernels.Planner.plan, lambda planner, instruction: planner._kept)

    class Executable(executable.Executable):
        RESIZES = resizes

        def __init__(self, program, shared=None):
            own, self.temporaries = workspace.Workspace(), []
            own.reserve(1)
            program.arena_bytes = 0

            def placed(buffer, *shape):
                self.temporaries.append(empty(shape, buffer.dtype))
                return self.temporaries[-1].ctypes.data - own._cell[0].ctypes.data

            for x in program.of_kind("temporary"):
                x.offset = derived(functools.partial(placed, x), *x.shape)
            with mock.patch.object(kernels, "Planner", Planner):
                super().__init__(program, own)

        def run(self, *arguments):
            results = self.program.of_kind("result")
            if self.program.symbols:  # the usual entry gives the table its sizes
                results, arguments = super().run(*arguments), arguments[: -len(self.program.symbols.symbols)]
            results = [empty(x.shape, x.dtype) for x in results]
            arrays = [*(fenced(x, side) for x in arguments), *results]
            addresses, block = np.array([*(x.ctypes.data for x in arrays), 0]), self.direct_call()
            direct = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(loader.load("direct"))
            assert direct(*block, addresses.ctypes.data, len(arrays)) == 0
            return [x.copy()[()] for x in results]

        def fast_path(self, signature):
            return None

    kernels.plan_routine = with_fenced_tables(PLAN_ROUTINE, lambda routine, kept: kept)
    cpu.Executable = Executable
    for module in (blocks, loops, pool, storage, workspace):
        module.aligned_empty = empty
