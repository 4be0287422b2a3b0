"""Runs an instruction on arrays of scalars."""

import operator
from typing import Any

import numpy as np

from jitgrad.backends.cpu.unrolled.memory import Memory
from jitgrad.backends.cpu.unrolled.scalars import COSTLY, Code, weight
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.sizes import Shape, c_strides
from jitgrad.graph.symbolic import derived, pin
from jitgrad.lower.program import STORES, Access, Fused, Matmul, Routine, Step
from jitgrad.lower.small_routines import SMALL_ROUTINES

_ON_BOOLS = {"max": "bitwise_or", "min": "bitwise_and"}


def _pinned(shape: Shape) -> Shape:
    return tuple(map(pin, shape))


def _in_order(steps: tuple[Step, ...]) -> list[int]:
    """Costly steps that can share a vector come together. As in any kernel, the stores come after all the loads."""
    levels: list[int] = []
    for step in steps:
        levels.append(max((levels[arg] for arg in step.args), default=0) + (step.maps and weight(step.op) == COSTLY))

    def key(i: int) -> tuple[Any, ...]:
        step = steps[i]
        is_costly = step.maps and weight(step.op) == COSTLY
        return (True,) if step.op in STORES else (False, levels[i], not is_costly, step.op * is_costly)

    return sorted(range(len(steps)), key=key)


def _reduced(code: Code, step: Step, terms: np.ndarray) -> np.ndarray:
    """Over the first axis, by halves. A sum starts from zero, and runs in float64."""
    op, adds_floats = REDUCTIONS[step.op], step.op == "sum" and step.dtype.startswith("float")
    terms = code("copy", terms, dtype="float64") if adds_floats else terms
    while half := len(terms) // 2:
        joined = code(_ON_BOOLS.get(step.op, op) if step.dtype == "bool" else op, terms[:half], terms[half : 2 * half])
        terms = np.concatenate([joined, terms[2 * half :]])
    return code("copy", code("add", terms[0], 0), dtype=step.dtype) if adds_floats else terms[0]


def _fused(code: Code, memory: Memory, fused: Fused, product: Any = None) -> None:
    """Values have the reduced axes first, so that those without them broadcast."""
    kept, reduced = _pinned(fused.kept), _pinned(fused.reduced)
    values: dict[int, Any] = {}
    for i in _in_order(fused.steps):
        step = fused.steps[i]
        args, shape = [values[arg] for arg in step.args], reduced + kept if step.inner or step.reduces else kept
        if step.maps:
            values[i] = code(step.op, *args, dtype=step.dtype)
        elif step.reduces:
            values[i] = _reduced(code, step, np.broadcast_to(args[0], shape).reshape(-1, *kept))
        elif not step.is_access:
            values[i] = product if step.op == "product" else code.constant(fused.constants[step.operand])
        else:
            buffer, offset, strides = fused.operands[step.operand]
            access = Access(buffer, offset, strides[len(kept) : len(shape)] + strides[: len(kept)])
            args = [np.broadcast_to(x, shape) for x in args]
            if step.op == "iota":
                places = (offset + sum(map(operator.mul, index, access.strides)) for index in np.ndindex(shape))
                values[i] = np.reshape([code.constant(derived(np.int64, x)) for x in places], shape)
            elif step.op in STORES:
                memory.store(access, args[0], args[1] if args[1:] else None, adds=step.op == "scatter")
            else:
                values[i] = memory.load(access, shape, *args)


def _matmul(code: Code, memory: Memory, matmul: Matmul) -> None:
    """The terms are added in the order of a register tile."""
    (*batch, rows, columns), depth = _pinned(matmul.epilogue.kept), pin(matmul.depth)
    a, b = memory.load(matmul.a, (*batch, rows, depth)), memory.load(matmul.b, (*batch, depth, columns))
    total = code.full((), 0, matmul.dtype)
    for k in range(depth):
        total = code("multiply_add", a[..., k, None], b[..., None, k, :], total)
    _fused(code, memory, matmul.epilogue, total)


def _routine(code: Code, memory: Memory, routine: Routine) -> None:
    shapes = map(_pinned, routine.shapes)
    inputs = [memory.load(x._replace(strides=c_strides(shape)), shape) for x, shape in zip(routine.inputs, shapes)]
    for buffer, output in zip(routine.written, SMALL_ROUTINES[routine.name].function(code, *inputs, **routine.options)):
        memory.store(Access(buffer, 0, (1,)), output.ravel())


def unroll(code: Code, memory: Memory, x: Fused | Matmul | Routine) -> None:
    if isinstance(x, Routine):
        return _routine(code, memory, x)
    return _matmul(code, memory, x) if isinstance(x, Matmul) else _fused(code, memory, x)
