"""Finds the loops in which rows never mix, so that a thread can take a band of them through every step alone."""

import math
from collections.abc import Iterator, Sequence

from jitgrad.graph.node import Shape
from jitgrad.lower.program import Access, Buffer, Fused, Instruction, Matmul

_LARGEST = 64 << 20  # bytes that a step may write, since such a loop's temporaries cannot share memory


def kernel_of(instruction: Fused | Matmul) -> Fused:
    return instruction.epilogue if isinstance(instruction, Matmul) else instruction


def _touched(instruction: Fused | Matmul) -> Iterator[tuple[Access, Shape | None]]:
    """Each access and the axes that it walks, or None where data decide its positions."""
    kernel = kernel_of(instruction)
    for step in kernel.steps:
        if step.operand >= 0 and step.op != "constant":
            yield kernel.operands[step.operand], kernel.kept + kernel.reduced if step.op in ("load", "store") else None
    if isinstance(instruction, Matmul):
        (*batch, rows, columns), depth = kernel.kept, instruction.depth
        yield instruction.a, (*batch, rows, depth) if len(instruction.a.strides) == len(kernel.kept) else None
        yield instruction.b, (*batch, depth, columns) if batch else None
        yield from ((x, None) for x in instruction.accesses[2:] if x not in kernel.operands)


def independent_rows(body: Sequence[Instruction]) -> int:
    """Into how many equal parts each instruction's first axis falls, such that no part uses what another writes."""
    kernels = [x for x in body if isinstance(x, Fused | Matmul) and not kernel_of(x).chunk]
    written = {buffer for x in kernels for buffer in x.written}
    if len(kernels) < len(body) or sum(x.nbytes for x in written) > _LARGEST:
        return 1
    rows = math.gcd(*(kernel_of(x).kept[0] for x in kernels))
    pitches: dict[Buffer, int] = {}
    for (buffer, offset, strides), shape in (pair for x in kernels for pair in _touched(x)):
        if buffer in written:
            if shape is None:
                return 1
            part = shape[0] // rows
            spans = [(length - 1) * stride for length, stride in zip((part, *shape[1:]), strides, strict=True)]
            low, high = offset + sum(min(x, 0) for x in spans), offset + sum(max(x, 0) for x in spans)
            pitch = part * strides[0]
            if not 0 <= low <= high < pitch == pitches.setdefault(buffer, pitch):
                return 1
    return rows
