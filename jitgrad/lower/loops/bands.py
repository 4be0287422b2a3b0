"""Finds the loops in which rows never mix, so that a thread can take a band of them through every step alone.

Such a loop's stacked arrays are then stored band by band. Stored step by step, the threads' pieces alternate, and each
thread's prefetcher keeps taking cache lines that its neighbour is about to write.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jitgrad.graph.node import Shape
from jitgrad.lower.program import Access, Buffer, Cursor, Fold, Fused, Instruction, Jump, Matmul, Program, kernel_of

_LARGEST = 64 << 20  # bytes that a step may write, since threads hold their own copies, which share no memory
_MOST_BANDS, _BAND_ROWS = 8, 16
_CACHED_WEIGHTS = 512 << 10  # bytes; each band reads them all, so a loop with more is better off with fewer bands


def band_count(rows: int) -> int:
    """It depends on the shape alone, since sums are split by it."""
    most = min(_MOST_BANDS, max(2, rows // _BAND_ROWS)) if rows >= 8 else 1
    return next((count for count in range(most // 2 * 2, 1, -2) if rows % count == 0), 1)


def _touched(instruction: Instruction) -> Iterator[tuple[Access, Shape | None]]:
    """Each access and the axes that it walks, or None where data decide its positions."""
    assert isinstance(instruction, Fused | Matmul)
    kernel = kernel_of(instruction)
    for step in kernel.steps:
        if step.is_access:
            yield kernel.operands[step.operand], kernel.kept + kernel.reduced if step.op in ("load", "store") else None
    if isinstance(instruction, Matmul):
        (*batch, rows, columns), depth = kernel.kept, instruction.depth
        yield instruction.a, None if instruction.gathered else (*batch, rows, depth)
        yield instruction.b, (*batch, depth, columns) if batch else None


def _mixed(body: Sequence[Instruction], rows: int) -> Iterator[Buffer]:
    """The buffers of which some row of an instruction uses more than its own equal part."""
    for (buffer, offset, strides), shape in (pair for x in body for pair in _touched(x)):
        if buffer and shape:
            part = shape[0] // rows
            spans = [(length - 1) * stride for length, stride in zip((part, *shape[1:]), strides, strict=True)]
            low, high = offset + sum(min(x, 0) for x in spans), offset + sum(max(x, 0) for x in spans)
            if 0 <= low <= high < part * strides[0] == math.prod(buffer.shape) / rows:
                continue
        if buffer:
            yield buffer


def independent_rows(body: Sequence[Instruction]) -> int:
    """Into how many equal parts each instruction's first axis falls, such that each uses only the same part of
    every buffer that the body writes."""
    kernels = [x for x in body if isinstance(x, Fused | Matmul) and not kernel_of(x).chunk]
    written = {buffer for x in kernels for buffer in x.written}
    if len(kernels) < len(body) or sum(x.nbytes for x in written) > _LARGEST:
        return 1
    rows = math.gcd(*(kernel_of(x).kept[0] for x in kernels))
    return rows if written.isdisjoint(_mixed(kernels, rows)) else 1


class _Unfit(Exception):
    """An access runs across the edge of a band, so no strides describe it once the bands are apart."""


class _ByBands:
    """Rewrites the accesses of a buffer of (steps, bands, piece) for the order (bands, steps, piece)."""

    def __init__(self, buffer: Buffer, row: int, bands: int) -> None:
        self._buffer, self._row, self._bands, self._piece = buffer, row, bands, row // bands
        self._band = math.prod(buffer.shape) // bands

    def _moved(self, position: int) -> int:
        step, within = divmod(position, self._row)
        return within // self._piece * self._band + step * self._piece + within % self._piece

    def _access(self, access: Access, shape: Shape | None) -> Access:
        if access.buffer is not self._buffer:
            return access
        if shape is None:
            raise _Unfit
        band, place = divmod(access.offset % self._row, self._piece)
        for length, stride in zip(shape, access.strides, strict=True):
            band += (length - 1) * (stride % self._row // self._piece)
            place += (length - 1) * (stride % self._piece)
        if band >= self._bands or place >= self._piece:
            raise _Unfit
        return Access(access.buffer, self._moved(access.offset), tuple(map(self._moved, access.strides)))

    def _fused(self, kernel: Fused) -> Fused:
        shapes = dict(_touched(kernel)) if not kernel.chunk else {}
        indexed = {access for access, shape in _touched(kernel) if shape is None}
        operands = [self._access(x, None if x in indexed else shapes.get(x)) for x in kernel.operands]
        return replace(kernel, operands=operands)

    def _matmul(self, matmul: Matmul) -> Matmul:
        a, (*batch, rows, columns) = matmul.a, matmul.epilogue.kept
        b = self._access(matmul.b, (*batch, matmul.depth, columns))
        matmul = replace(matmul, b=b, epilogue=self._fused(matmul.epilogue))
        if not matmul.gathered or a.buffer is not self._buffer:
            return replace(matmul, a=self._access(a, (*batch, rows, matmul.depth)))
        (down, along), rank = matmul.gathered, len(batch)
        a = a._replace(strides=(*a.strides[:rank], *down.strides, *along.strides))
        a = self._access(a, (*batch, *down.lengths, *along.lengths))
        middle = rank + len(down.lengths)
        folds = Fold(down.lengths, a.strides[rank:middle]), Fold(along.lengths, a.strides[middle:])
        if all(x.strides[i - 1] == x.lengths[i] * x.strides[i] for x in folds for i in range(1, len(x.lengths))):
            strides = (*a.strides[:rank], *(x.strides[-1] if x.strides else 0 for x in folds))
            return replace(matmul, a=a._replace(strides=strides), gathered=None)
        return replace(matmul, a=a._replace(strides=(*a.strides[:rank], 0, 0)), gathered=folds)

    def _jump(self, jump: Jump, bands: int) -> Jump:
        cursors = list(jump.cursors)
        for i, (row, start, step, _) in enumerate(cursors):
            if start.buffer is self._buffer:
                if (abs(step), bands) != (self._row, self._bands) or start.offset % self._row or self._row % bands:
                    raise _Unfit
                start = start._replace(offset=self._moved(start.offset))
                cursors[i] = Cursor(row, start, step // bands, self._band - self._piece)
        return replace(jump, cursors=cursors, bands=bands)

    def __call__(self, instruction: Instruction, bands: int) -> Instruction:
        """`bands` is the number that suits the instruction, if it opens or closes a loop."""
        if isinstance(instruction, Jump):
            return self._jump(instruction, bands)
        if isinstance(instruction, Fused):
            return self._fused(instruction)
        if isinstance(instruction, Matmul):
            return self._matmul(instruction)
        raise _Unfit


def _bands_of(jump: Jump, body: Sequence[Instruction]) -> int:
    """The number of bands in which a loop's stacked arrays are best stored."""
    count = band_count(jump.rows)
    weights = [x.depth * x.epilogue.kept[-1] * x.dtype.itemsize for x in body if isinstance(x, Matmul)]
    return count if weights and (sum(weights) <= _CACHED_WEIGHTS or count == 2) else 1


def store_by_bands(program: Program) -> None:
    """Reorders each temporary that loops fill row by row, if all that use it can follow. No result changes."""
    instructions = program.instructions
    bands: dict[int, int] = {}  # by the place of each jump
    filled: dict[Buffer, tuple[int, int]] = {}  # the size of a row, and its bands
    shared: set[Buffer] = set()  # those of which a band reads another's rows
    for end, jump in enumerate(instructions):
        if not isinstance(jump, Jump) or not jump.closes_counted:
            continue
        body = instructions[end + jump.distance : end]
        if (count := _bands_of(jump, body)) > 1:
            bands[end] = bands[end + jump.distance - 1] = count
            written, mixed = {buffer for x in body for buffer in x.written}, set(_mixed(body, jump.rows))
            filled |= {x.start.memory: (abs(x.step), count) for x in jump.cursors if x.row in written}
            shared.update(x.start.memory for x in jump.cursors if x.row in mixed)
    if not filled:
        return
    users: dict[Buffer | None, set[int]] = defaultdict(set)
    for i, instruction in enumerate(instructions):
        for access in instruction.accesses:
            users[access.buffer].add(i)
    for buffer, (row, count) in filled.items():
        if buffer.kind == "temporary" and buffer not in shared and math.prod(buffer.shape) % row == 0:
            moved = _ByBands(buffer, row, count)
            with contextlib.suppress(_Unfit):  # which is raised before any instruction is replaced
                for i, instruction in [(i, moved(instructions[i], bands.get(i, 1))) for i in users[buffer]]:
                    instructions[i] = instruction
