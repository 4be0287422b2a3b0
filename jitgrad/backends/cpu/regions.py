"""Finds the regions of a program: loops of small instructions, each of which becomes one native function.

Starting a kernel takes about 10 ns, which is several times what a step on scalars computes. In a region the smallest
kernels are written out element by element, their values stay in registers, and jumps and checks are branches. It calls
any other kernels, on its own thread.
"""

import math

from jitgrad.backends.cpu.form import cycles_of_step
from jitgrad.lower.loops.heaps import STACK_ROUTINES
from jitgrad.lower.program import Check, Fused, Instruction, Jump, Matmul, Program, Routine, is_host_call

MOST_UNROLLED = 16  # elements
_UNROLLED_CYCLES = 150  # with more, vectors repay the start of a kernel
_LANES, _FEWEST_PACKED = 4, 6  # of a vector in a region, and the elements that are worth one
_PACKED_OPS = {
    *("load", "store", "constant", "sum"),
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "maximum", "where"),
}
_CALLED_CYCLES = 20_000  # a longer kernel may be worth sharing among threads
_CALL_CYCLES = 50
_MOST_STATEMENTS = 4000  # bounds the time to compile
_BAND_ROWS = 8  # with as many independent rows, threads may each take some through the loop


def is_stack_routine(x: Instruction) -> bool:
    return isinstance(x, Routine) and x.name in STACK_ROUTINES


def _work(kernel: Fused) -> float:
    return sum(cycles_of_step(x) * (kernel.size if x.inner else math.prod(kernel.kept)) for x in kernel.steps)


def lanes_of(kernel: Fused) -> int:
    """How many elements of an unrolled kernel go side by side. Packing them pays only for a long run of arithmetic."""
    fits = math.prod(kernel.kept) >= _FEWEST_PACKED and _work(kernel) > _UNROLLED_CYCLES
    return _LANES if fits and all(x.op in _PACKED_OPS for x in kernel.steps) else 1


def is_unrolled(x: Instruction) -> bool:
    """Whether a region writes the instruction out element by element."""
    if isinstance(x, Fused):
        return x.size == 1 or (x.size <= MOST_UNROLLED and not x.chunk and _work(x) <= _UNROLLED_CYCLES * lanes_of(x))
    if isinstance(x, Routine):
        return is_stack_routine(x) and all(math.prod(shape) <= MOST_UNROLLED for shape in (*x.shapes, *x.made))
    return isinstance(x, Check | Jump)


def cycles_in_region(x: Instruction) -> float:
    """A rough time."""
    if isinstance(x, Check | Jump):
        return 1
    if isinstance(x, Fused):
        return _work(x) / 2 if is_unrolled(x) else _CALL_CYCLES + _work(x) / 4
    if isinstance(x, Matmul):
        return _CALL_CYCLES + x.epilogue.size * x.depth / 8
    size = sum(map(math.prod, (*x.shapes, *x.made)))
    return size if is_stack_routine(x) else _CALL_CYCLES + size**2


def _is_region(loop: list[Instruction]) -> bool:
    called = [x for x in loop if not (is_unrolled(x) or is_stack_routine(x))]
    kernels = [x for x in loop if isinstance(x, Fused) and is_unrolled(x)]
    if any(is_host_call(x) or cycles_in_region(x) > _CALLED_CYCLES for x in called):
        return False
    if called and any(isinstance(x, Jump) and (x.rows >= _BAND_ROWS or x.handovers) for x in loop):
        return False
    return (
        len(called) <= 2 * len(kernels)
        and sum(x.size * len(x.steps) / lanes_of(x) for x in kernels) <= _MOST_STATEMENTS
    )


def regions(program: Program) -> list[range]:
    """The outermost loops that qualify. A stack routine outside them is a region by itself."""
    found, instructions, end = [], program.instructions, len(program.instructions)
    while (end := end - 1) >= 0:
        last = instructions[end]
        start = end + last.distance - last.counted if isinstance(last, Jump) and last.distance < 0 else end
        if is_stack_routine(last) or (start < end and _is_region(instructions[start : end + 1])):
            found.append(range(start, end + 1))
            end = start
    return found[::-1]
