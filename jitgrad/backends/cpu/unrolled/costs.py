"""Which instructions are small enough to be written out, and what they then cost to compile and to run."""

import math

from jitgrad.backends.cpu.form import cycles_of_step, is_external
from jitgrad.backends.cpu.unrolled.memory import MOST_HELD
from jitgrad.backends.cpu.unrolled.scalars import weight
from jitgrad.graph.symbolic import hint, pin
from jitgrad.lower.loops.heaps import STACK_ROUTINES
from jitgrad.lower.program import STORES, Check, Fused, Instruction, Jump, Matmul, Routine, Step
from jitgrad.lower.small_routines import SMALL_ROUTINES

CALL_CYCLES = 50
_MOST_KEPT, _MOST_TERMS = 64, 512  # the results of a kernel, and the multiplications of a product
_MOST_PUSHED = 16  # elements
_LONGEST_SIDE = 8  # of a matrix that is factorised, or a row that is sorted
_MOST_STATEMENTS = 400  # with more, the start of a kernel is a small part of its time
LANES = 4  # the estimates are the same for every processor, so that results are too
_ACCESSES = ("load", "gather", "iota", *STORES)


def is_stack_routine(x: Instruction) -> bool:
    return isinstance(x, Routine) and x.name in STACK_ROUTINES


def _elements(kernel: Fused, step: Step) -> int:
    return kernel.size if step.inner or step.reduces else math.prod(kernel.kept)


def _statements(step: Step, elements: int) -> float:
    if step.op in ("gather", "put", "scatter"):
        return elements
    return math.ceil(elements / LANES) * (0.5 if step.is_access else weight(step.op) * (step.op != "constant"))


def statements(x: Instruction) -> float:
    """About how many a small instruction becomes. Its sizes are pinned."""
    if isinstance(x, Fused):
        return sum(_statements(step, pin(_elements(x, step))) for step in x.steps)
    if isinstance(x, Matmul):
        return statements(x.epilogue) + 2 * pin(x.depth * x.epilogue.size) / LANES
    if not isinstance(x, Routine) or is_stack_routine(x):
        return 1
    return pin(math.prod(x.shapes[-1])) * (1 if x.name == "cumulate" else hint(x.shapes[0][-1]) / 2)


def _is_small(x: Fused | Matmul | Routine) -> bool:
    if isinstance(x, Fused):
        is_plain = not x.chunk and all(
            step.op in _ACCESSES if step.is_access else not is_external(step) for step in x.steps
        )
        return is_plain and x.size <= MOST_HELD and math.prod(x.kept) <= _MOST_KEPT
    if isinstance(x, Matmul):
        return not x.gathered and x.epilogue.size * x.depth <= _MOST_TERMS and _is_small(x.epilogue)
    is_short = x.name in SMALL_ROUTINES and (x.name == "cumulate" or x.shapes[0][-1] <= _LONGEST_SIDE)
    return is_short and all(math.prod(shape) <= _MOST_KEPT for shape in x.shapes)


def can_unroll(x: Instruction) -> bool:
    if isinstance(x, Check | Jump) or (isinstance(x, Fused) and x.size == 1):
        return True
    if isinstance(x, Routine) and is_stack_routine(x):
        return all(math.prod(shape) <= _MOST_PUSHED for shape in (*x.shapes, *x.made))
    return _is_small(x) and statements(x) <= _MOST_STATEMENTS


def cycles_in_region(x: Instruction) -> float:
    """A rough time."""
    if isinstance(x, Check | Jump):
        return 1
    if isinstance(x, Fused):
        work = sum(cycles_of_step(step) * _elements(x, step) for step in x.steps)
        return work / 2 if x.size == 1 else work / 4 + CALL_CYCLES * (not can_unroll(x))
    if isinstance(x, Matmul):
        return x.epilogue.size * x.depth / 8 + CALL_CYCLES * (not can_unroll(x))
    size = sum(map(math.prod, (*x.shapes, *x.made)))
    return size if is_stack_routine(x) else 3 * size if can_unroll(x) else CALL_CYCLES + size**2
