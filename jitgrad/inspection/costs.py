"""The arithmetic that one run of an instruction needs, and the least memory that it must read and write."""

import math

from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.sizes import Shape
from jitgrad.lower.program import STORES, Access, Fused, Instruction, Matmul, Routine, Step


def _indices(fused: Fused, step: Step) -> int:
    along = step.inner or step.reduces
    return fused.size if along else fused.size // math.prod(fused.reduced)


def flops(instruction: Instruction) -> int:
    """Floating-point operations. An elementwise op counts as one, be it `add` or `exp`."""
    if isinstance(instruction, Matmul):
        return 2 * instruction.epilogue.size * instruction.depth + flops(instruction.epilogue)
    if isinstance(instruction, Fused):
        steps = (x for x in instruction.steps if x.maps or x.reduces or x.op == "scatter")
        return sum(_indices(instruction, x) for x in steps if x.dtype.startswith("float") and x.op != "copy")
    if isinstance(instruction, Routine):
        return int(PRIMITIVES[instruction.name].flops(*instruction.shapes, **instruction.options))
    return 0


def _bytes(access: Access, count: int) -> int:
    return min(count * access.buffer.dtype.itemsize, access.buffer.nbytes) if access.buffer else 0


def _strided_bytes(access: Access, shape: Shape) -> int:
    return _bytes(access, math.prod(length for length, stride in zip(shape, access.strides) if stride))


def _fused_bytes(fused: Fused) -> int:
    totals: dict[object, int] = {}  # several windows of one buffer together move no more than all of it
    for step in fused.steps:
        if step.is_access and (buffer := (access := fused.operands[step.operand]).buffer):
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
