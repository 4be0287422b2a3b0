"""Describes routines to their kernels. A task takes a range of the batch, and has work memory of its own."""

import math

from jitgrad.backends.cpu import blocks, lapack, loader, tasks
from jitgrad.graph.lapack import LARGEST_INTEGER, address
from jitgrad.graph.symbolic import bound, hint
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Routine

_LARGEST_OWN_SIDE = 12  # plain loops are quicker than a call to LAPACK, which also takes a lock
_SORTED_BLOCK = 128  # keys: a whole number of the blocks of any target


def _needs(routine: Routine, side: int, itemsize: int) -> tuple[str, int, int, float]:
    """For one row or matrix: LAPACK's function, the elements and then other bytes of work memory, and rough cycles."""
    match routine.name:
        case "cumulate":
            return "", 0, blocks.WORD * side, 2 * math.prod(routine.shapes[0][-2:])
        case "recurrence":
            return "", 0, 0, routine.shapes[1][-1] * (8 + side)
        case "argsort" if side > LARGEST_INTEGER:  # a place and the rest of its key would not fit one word
            raise ValueError(f"a row of {side:,} is too long for argsort: the limit is {LARGEST_INTEGER:,}")
        case "sort" | "argsort":
            length = 2 * ceiling(side, _SORTED_BLOCK) * _SORTED_BLOCK * routine.written[0].dtype.itemsize // itemsize
            return "", length, 0, 100 + side * math.log2(hint(side) + 1)
        case "cholesky":
            return "potrf", 0, 0, 10 * side**2 + side**3 / 32
        case "lu":
            return "getrf", 0, 4 * side, 20 * side**2 + side**3 / 16
        case "triangular_solve":
            return "trsm", 0, 0, math.prod(routine.shapes[1][-2:]) * (10 + side / 8) + side**2
    raise NotImplementedError(f"the CPU backend has no routine named {routine.name}")


def plan(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    """The kernel of a scan, a sort or a factorisation."""
    shape, options = routine.shapes[0], routine.options
    dtype, side = routine.inputs[0].memory.dtype, shape[-1]
    name, floats, other_bytes, _ = _needs(routine, side, dtype.itemsize)
    cycles = _needs(kept.at_hand(routine), hint(side), dtype.itemsize)[3]
    batch = math.prod(shape[: -1 if routine.name in ("sort", "argsort", "recurrence") else -2])
    rows, columns = (1, *routine.shapes[-1])[-2:]
    if name and max(rows, columns) > LARGEST_INTEGER:
        raise ValueError(f"a matrix of shape {rows, columns} is too large for LAPACK")

    calls = name and (side > _LARGEST_OWN_SIDE or rows * columns > 1024)
    functions = [address(name, dtype), address("trsv", dtype), lapack.threads()] if calls else [0] * 3
    spans, within = lapack.shared_out(batch, cycles, bool(calls))
    flags = [options.get(flag, False) for flag in ("lower", "transposed", "unit", "right")]
    words = [*blocks.RoutineJob._make([side, rows, columns, *functions, within, *flags, floats])]
    shapes = [*routine.shapes, *routine.made]
    for access, extent in zip(routine.accesses, shapes):
        words += [access.memory.number, access.itemsize * access.offset, access.itemsize * math.prod(extent) // batch]
    words += [0, 0, 0] * (4 - len(shapes))

    work_bytes = blocks.ARGUMENT_BYTES + floats * dtype.itemsize + other_bytes
    boxes: list[tuple[int, ...]] = [(*span, kept.room(bound(work_bytes))) for span in spans]
    code = loader.load("routine", f"{options.get('op', routine.name)} {dtype.name}")
    return tasks.Kernel(code, words, tasks.Split(boxes, len(boxes), hint(batch) * cycles))
