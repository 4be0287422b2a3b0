"""Finds the regions of a program: loops and long runs of small instructions, each of which becomes one native function.

Starting a kernel takes about 10 ns, which is several times what a step on a small array computes. In a region such
instructions are written out element by element, their values stay in registers, and jumps and checks are branches. It
calls any other kernels, on its own thread.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator

from jitgrad.backends.cpu.region_source import RegionSource, TooLongError
from jitgrad.backends.cpu.unrolled.costs import (
    CALL_CYCLES,
    LANES,
    can_unroll,
    cycles_in_region,
    is_stack_routine,
    statements,
)
from jitgrad.lower.program import Fused, Instruction, Jump, Program, is_host_call

_CALLED_CYCLES = 20_000  # a longer kernel may be worth sharing among threads
_MOST_STATEMENTS, _MOST_IN_RUNS = 6000, 12_000  # of a loop, and of all a program's runs; they bound the time to compile
_MOST_SCATTERED = 512  # stores at computed addresses, of which a longer run can take LLVM minutes
_BAND_ROWS = 8  # with as many independent rows, threads may each take some through the loop
_SHORTEST_RUN = 12  # instructions. Fewer do not repay code that no other program shares
_STATEMENTS_IN_RUN = 150  # of an instruction that loops: beside more, its start is not worth saving outside a loop
_LEAST_GAIN = 0.05  # of the program's time
_WHILE_STEPS = 10  # a guess


def _loop_of(instructions: list[Instruction], end: int) -> range:
    """The loop that this instruction closes, or else nothing."""
    last = instructions[end]
    return (
        range(end + last.distance - last.counted, end + 1) if isinstance(last, Jump) and last.distance < 0 else range(0)
    )


def _scattered(x: Instruction) -> int:
    return x.size * sum(step.op in ("put", "scatter") for step in x.steps) if isinstance(x, Fused) else 0


def _called_in(loop: list[Instruction]) -> set[int] | None:
    """None if the loop is no region. If it has too much to write out, the longest instructions are called."""
    jumps = [x for x in loop if isinstance(x, Jump)]
    if any(x.handovers or x.bands > 1 for x in jumps) or any(map(is_host_call, loop)):
        return None
    lengths = {i: statements(x) for i, x in enumerate(loop) if can_unroll(x)}
    total = sum(lengths.values())
    for i in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if total > _MOST_STATEMENTS and lengths[i] > 1:
            total -= lengths.pop(i)
    scattered = {i: n for i in lengths if (n := _scattered(loop[i])) > LANES}
    if sum(scattered.values()) > _MOST_SCATTERED:
        total -= sum(map(lengths.pop, scattered))
    kernels = [x for i, x in enumerate(loop) if i not in lengths and not is_stack_routine(x)]
    if kernels and any(x.rows >= _BAND_ROWS for x in jumps):
        return None
    if len(kernels) > 2 * sum(not isinstance(loop[i], Jump) for i in lengths) or total > _MOST_STATEMENTS:
        return None
    return None if any(cycles_in_region(x) > _CALLED_CYCLES for x in kernels) else set(range(len(loop))) - set(lengths)


def _loops(program: Program) -> Iterator[RegionSource]:
    """The outermost that qualify. A stack routine outside them is a region by itself."""
    instructions, end = program.instructions, len(program.instructions)
    while (end := end - 1) >= 0:
        span = range(end, end + 1) if is_stack_routine(instructions[end]) else _loop_of(instructions, end)
        if span and (called := _called_in(instructions[span.start : span.stop])) is not None:
            yield RegionSource(program, span, called)
            end = span.start


def _rounds_by_form(x: Instruction) -> bool:
    """Whether its result depends on the order in which a kernel takes the terms of a reduction."""
    steps = x.steps if isinstance(x, Fused) and x.size > 2 * math.prod(x.kept) else ()
    return any(step.op in ("sum", "prod") and step.dtype.startswith("float") for step in steps)


def _fits_run(x: Instruction) -> bool:
    if isinstance(x, Jump):
        return x.distance > 0 and not x.counted
    if is_stack_routine(x) or not can_unroll(x):
        return False
    return (isinstance(x, Fused) and x.size <= LANES) or statements(x) <= _STATEMENTS_IN_RUN


def _runs(instructions: list[Instruction]) -> Iterator[range]:
    """The longest runs of small instructions and whole branches, outside every loop."""
    inside = set[int]()  # the instructions that a jump joins to the one before
    for i, x in enumerate(instructions):
        if isinstance(x, Jump):
            inside.update(range(i + 1, i + x.distance) if x.distance > 0 else range(i + x.distance + 1, i + 1))
    edges = [i for i in range(len(instructions) + 1) if i not in inside]
    units = itertools.starmap(range, itertools.pairwise(edges))
    for fits, group in itertools.groupby(units, lambda unit: all(_fits_run(instructions[i]) for i in unit)):
        if fits and len(run := [i for unit in group for i in unit]) >= _SHORTEST_RUN:
            yield range(run[0], run[-1] + 1)


def _cycles(instructions: list[Instruction]) -> float:
    """Of the whole program, as separate kernels."""
    each = [cycles_in_region(x) + CALL_CYCLES for x in instructions]
    for end, x in enumerate(instructions):
        for i in _loop_of(instructions, end):
            each[i] *= isinstance(x, Jump) and (x.trips or _WHILE_STEPS)
    return sum(each)


def _straight(program: Program) -> Iterator[RegionSource]:
    """They round as their kernels do. So a program whose sizes vary can do without them, and compile nothing new."""
    runs, left = [] if program.symbols else list(_runs(program.instructions)), _MOST_IN_RUNS
    least = _LEAST_GAIN * _cycles(program.instructions) / CALL_CYCLES if runs else 0
    for span in sorted(runs, key=len, reverse=True):
        called = {i for i, number in enumerate(span) if _rounds_by_form(program.instructions[number])}
        if len(span) - 2 * len(called) >= least:
            with contextlib.suppress(TooLongError):  # only by writing it does one learn how much is folded
                source = RegionSource(program, span, called, most=4 * left)
                if len(source.lines) <= left:
                    left -= len(source.lines)
                    yield source


def regions(program: Program) -> list[RegionSource]:
    return sorted([*_loops(program), *_straight(program)], key=lambda x: x.span.start)
