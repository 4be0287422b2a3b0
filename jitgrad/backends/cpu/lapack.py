"""Describes calls of LAPACK to their kernel, and shares out the threads.

OpenBLAS's number of threads also holds for the user's own calls of SciPy. So the first kernel to start notes it, each
one lowers it to what its work repays, and the last to end restores it.
"""

import ctypes
import functools
import itertools
import math

import numpy as np

from jitgrad import system
from jitgrad.backends.cpu import loader, pool, tasks
from jitgrad.backends.cpu.blocks import LapackJob, LapackPlace, LapackThreads, Words
from jitgrad.graph.lapack import INTEGER, Call, Given, Scratch, Workspace, address, layout, library
from jitgrad.graph.symbolic import hint
from jitgrad.lower.program import Routine

_CYCLES_PER_THREAD = 250_000  # its threads wait for each other many times a call
_MOST_ROTATED, _LONGEST_ROTATED = 6, 16  # the sides up to which Jacobi's method is quicker
_MOST_CALLERS = 64  # OpenBLAS has buffers for no more

_state = np.zeros(len(LapackThreads), np.int64)


@functools.cache
def threads() -> int:
    """The address of the `LapackThreads`. It is zero if SciPy was built on another library, which then has its way."""
    libraries = system.dependencies(library().cython_lapack.__file__)
    for linked, prefix in itertools.product(libraries, ("scipy_openblas", "openblas")):
        if hasattr(linked, f"{prefix}_set_num_threads"):
            for place, verb in ((LapackThreads.GET, "get"), (LapackThreads.SET, "set")):
                _state[place] = ctypes.cast(linked[f"{prefix}_{verb}_num_threads"], ctypes.c_void_p).value or 0
            system.at_fork(after_in_child=_forget_callers)
            return _state.ctypes.data
    return 0


def _forget_callers() -> None:
    """The kernels that other threads were running never end in a forked child."""
    if _state[LapackThreads.CALLERS]:
        ctypes.CFUNCTYPE(None, ctypes.c_int)(int(_state[LapackThreads.SET]))(int(_state[LapackThreads.BEFORE]))
    _state[[LapackThreads.LOCK, LapackThreads.CALLERS]] = 0


def shared_out(batch: int, cycles: float, has_threads: bool = True) -> tuple[list[tuple[int, int]], int]:
    """Either our threads share out the batch, or LAPACK's share each matrix: our ranges, and its number."""
    limit = min(pool.shared.limit, _MOST_CALLERS)
    ours = max(1, min(limit, hint(batch), int(math.sqrt(hint(batch) * cycles / tasks.CYCLES_PER_THREAD) / 2)))
    within = min(limit, int(math.sqrt(cycles / _CYCLES_PER_THREAD))) if has_threads else 1
    ours, within = (ours, 1) if ours >= within else (1, within)
    return list(itertools.pairwise(batch * i // ours for i in range(ours + 1))), within


def _eigh(routine: Routine) -> Call:
    dtype, n, vectors = routine.inputs[0].memory.dtype, routine.shapes[0][-1], routine.options["vectors"]
    matrix, square = Given(3, 0) if vectors else Scratch(n * n * dtype.itemsize, 0), ((n, n), dtype)
    arguments = "NV"[vectors], "L", n, matrix, n, Given(1), Workspace(dtype), Workspace(INTEGER), Given(2)
    return Call("syevd", dtype, arguments, (square,), (((n,), dtype), ((), INTEGER), *[square] * vectors))


def _shortcut(call: Call) -> int:
    """A kernel of ours that a task tries first, on the arguments and on more memory; or zero."""
    shape = call.inputs[0][0]
    is_small = str(call) == "dgesdd" and min(shape) <= _MOST_ROTATED and max(shape) <= _LONGEST_ROTATED
    return loader.load("jacobi") if is_small and call.any_signs else 0


def plan(routine: Routine, kept: Words) -> tasks.Kernel:
    call = _eigh(routine) if routine.name == "eigh" else routine.options["call"]
    batch, arguments = math.prod(routine.shapes[0]) // math.prod(call.inputs[0][0]), layout(call)
    spans, within = shared_out(batch, call.cycles())
    operands = [
        LapackPlace(x.memory.number, x.itemsize * x.offset, x.itemsize * math.prod(shape) // batch)
        for x, shape in zip(routine.accesses, [*routine.shapes, *routine.made])
    ]
    words = [*LapackJob(address(call.name, call.dtype), threads(), within, len(arguments.places))]
    for x in arguments.places:
        words += LapackPlace(offset=x.offset) if x.operand is None else operands[x.operand]
        words += LapackPlace() if x.copy_of is None else operands[x.copy_of]
    boxes: list[tuple[int, ...]] = [(*span, kept.data(arguments.memory()), _shortcut(call)) for span in spans]
    return tasks.Kernel(loader.load("lapack"), words, tasks.Split(boxes, len(boxes), batch * call.cycles()))
