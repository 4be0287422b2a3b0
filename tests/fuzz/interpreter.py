"""Lets the NumPy backend run what is lowered for the others: split reductions, counted loops and bands of rows."""

from dataclasses import replace

import numpy as np
from lower import checker

from jitgrad.backends import numpy
from jitgrad.graph.elementwise import neutral
from jitgrad.lower.program import Fused, Jump, Matmul, Step, kernel_of, rebound


def _cut(fused, axis, start, stop):
    shape = [*fused.kept, *fused.reduced]
    shape[axis], rank = stop - start, len(fused.kept)
    operands = [x._replace(offset=x.offset + start * x.strides[axis]) for x in fused.operands]
    return replace(fused, operands=operands, kept=tuple(shape[:rank]), reduced=tuple(shape[rank:]), chunk=0)


def _parts(fused):
    axis, length = len(fused.kept) + fused.chunked_axis, fused.reduced[fused.chunked_axis]
    assert fused.kept[0] * fused.chunk >= length
    for i in range(fused.kept[0]):
        part, start = _cut(fused, 0, i, i + 1), i * fused.chunk
        if start < length:
            yield _cut(part, axis, start, min(start + fused.chunk, length))
            continue
        for store in (x for x in fused.steps if x.op == "store" and not x.inner):
            dtype, target = np.dtype(store.dtype), part.operands[store.operand]
            steps = Step("constant", store.dtype, (), 0), Step("store", store.dtype, (0,), 0)
            value = dtype.type(neutral(fused.steps[store.args[0]].op, dtype))
            yield Fused(steps, [target._replace(strides=target.strides[: len(part.kept)])], [value], part.kept)


def _band(instruction, start, stop, rows):
    each = kernel_of(instruction).kept[0] // rows
    kernel = _cut(kernel_of(instruction), 0, start * each, stop * each)
    if isinstance(instruction, Fused):
        return kernel
    a, b = (x._replace(offset=x.offset + start * each * x.strides[0]) for x in (instruction.a, instruction.b))
    batched = len(kernel.kept) > 2
    assert batched or not instruction.gathered, "a band cannot start in the middle of a fold"
    return replace(instruction, a=a, b=b if batched else instruction.b, epilogue=kernel)


def _unrolled(opening, body):
    """Later bands run first, each through every step."""
    rows, count = opening.rows, opening.bands if opening.bands > 1 else min(opening.rows, 2)
    for number in reversed(range(count)):
        band = [_band(x, rows * number // count, rows * (number + 1) // count, rows) if count > 1 else x for x in body]
        places = {row: start._replace(offset=start.offset + number * gap) for row, start, _, gap in opening.cursors}
        for _ in range(opening.trips):
            yield from [rebound(x, places) for x in band]
            for row, source in opening.handovers:
                places[row] = places[source]
            places |= {x.row: places[x.row]._replace(offset=places[x.row].offset + x.step) for x in opening.cursors}


def plain(instructions):
    found, starts, jumps, i = [], {}, [], 0
    while i < len(instructions):
        starts[i], x = len(found), instructions[i]
        if isinstance(x, Jump) and x.counted:
            ends = (j for j, y in enumerate(instructions) if j > i and isinstance(y, Jump) and y.counted)
            end = next(j for j in ends if instructions[j].distance == i + 1 - j)
            found += _unrolled(x, plain(instructions[i + 1 : end]))
            i = end
        elif isinstance(x, Fused) and x.chunk:
            found += _parts(x)
        else:
            jumps += [i] * isinstance(x, Jump)
            found.append(x)
        i += 1
    starts[i] = len(found)
    for i in jumps:
        found[starts[i]] = replace(instructions[i], distance=starts[i + instructions[i].distance] - starts[i])
    return found


def _check(program, unrolled):
    """The checker follows straight lines only, and every element."""
    if not any(isinstance(x, Jump) for x in program.instructions):
        checker.check_arena(program)
        checker.check_state(program)
    kernels = [kernel_of(x) for x in unrolled.instructions if isinstance(x, Fused | Matmul)]
    if not any(isinstance(x, Jump) for x in unrolled.instructions) and sum(x.size + 500 for x in kernels) < 50_000:
        checker.check_memory(unrolled)


class Executable(numpy.Executable):
    def __init__(self, program, workspace=None):
        unrolled = replace(program, instructions=plain(program.instructions))
        if program.undo:
            unrolled.undo = program.undo._replace(
                commit=unrolled.instructions.index(program.instructions[program.commit])
            )
        _check(program, unrolled)
        super().__init__(unrolled)
        self._arena[...] = 0x7F  # a huge number of any dtype, for whatever reads before it writes
