"""The arithmetic that one run of an instruction needs, and the least memory that it must read and write."""

import math

from jitgrad.graph.attention import OUTPUTS as ATTENTION
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS
from jitgrad.graph.node import Shape
from jitgrad.lower.program import STORES, Access, Fused, Instruction, Matmul, Routine, Step

_CUBES = {"cholesky": 1 / 3, "lu": 2 / 3, "eigh": 4 / 3}  # the textbook counts, over the side cubed
_CUBES_WITH_VECTORS = 9


def _indices(fused: Fused, step: Step) -> int:
    along = step.inner or step.op in REDUCTIONS
    return fused.size if along else fused.size // math.prod(fused.reduced)


def _routine_flops(routine: Routine) -> float:
    name, shapes = routine.name, routine.shapes
    if name in ATTENTION:
        q, k, v = shapes[:3]
        queries, keys = q[-2], k[-2]
        square = min(queries, keys)
        pairs = square * (square + 1) // 2 + (queries - square) * keys if routine.options["causal"] else queries * keys
        widths = q[-1] + v[-1] if name == "attention" else 3 * q[-1] + 2 * v[-1]
        return 2 * math.prod(q[:-2]) * pairs * widths
    if name == "triangular_solve":
        return math.prod(shapes[1]) * shapes[0][-1]
    if name in _CUBES:
        cubes = _CUBES_WITH_VECTORS if routine.options.get("vectors") else _CUBES[name]
        return cubes * math.prod(shapes[0]) * shapes[0][-1]
    return math.prod(shapes[0]) if name == "cumulate" else 0


def flops(instruction: Instruction) -> int:
    """Floating-point operations. An elementwise op counts as one, be it `add` or `exp`."""
    if isinstance(instruction, Matmul):
        return 2 * instruction.epilogue.size * instruction.depth + flops(instruction.epilogue)
    if isinstance(instruction, Fused):
        steps = (x for x in instruction.steps if x.op in ELEMENTWISE or x.op in REDUCTIONS or x.op == "scatter")
        return sum(_indices(instruction, x) for x in steps if x.dtype.startswith("float") and x.op != "copy")
    return int(_routine_flops(instruction)) if isinstance(instruction, Routine) else 0


def _bytes(access: Access, count: int) -> int:
    return min(count * access.buffer.dtype.itemsize, access.buffer.nbytes) if access.buffer else 0


def _strided_bytes(access: Access, shape: Shape) -> int:
    return _bytes(access, math.prod(length for length, stride in zip(shape, access.strides) if stride))


def _fused_bytes(fused: Fused) -> int:
    totals: dict[object, int] = {}  # several windows of one buffer together move no more than all of it
    for step in fused.steps:
        if step.operand >= 0 and step.op != "constant" and (buffer := (access := fused.operands[step.operand]).buffer):
            if step.op in ("gather", "put", "scatter"):
                size = _bytes(access, _indices(fused, step))
            else:
                size = _strided_bytes(access, fused.kept + fused.reduced)
            key = buffer, step.op in STORES
            totals[key] = min(totals.get(key, 0) + size, buffer.nbytes)
    return sum(totals.values())


def moved_bytes(instruction: Instruction) -> int:
    """Each element counts once if it is read and once if it is written, wherever in the caches it is."""
    if isinstance(instruction, Matmul):
        (*batch, rows, columns), a, depth = instruction.epilogue.kept, instruction.a, instruction.depth
        a = a._replace(strides=(*a.strides[:-2], 1, 1)) if instruction.gathered else a
        sides = _strided_bytes(a, (*batch, rows, depth)) + _strided_bytes(instruction.b, (*batch, depth, columns))
        return sides + _fused_bytes(instruction.epilogue)
    if isinstance(instruction, Routine):
        inputs = sum(map(_strided_bytes, instruction.inputs, instruction.shapes))
        return inputs + sum(buffer.nbytes for buffer in instruction.written)
    return _fused_bytes(instruction) if isinstance(instruction, Fused) else 0
