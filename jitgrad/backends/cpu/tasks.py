"""Splits instructions into tasks for threads.

Only kept axes are cut, so every sum runs in one order whatever the number of threads. Among the ways to cut, a rough
model in cycles picks the quickest. It counts the bytes that must move between cores, since those often cost more than
the arithmetic: so a weight matrix is updated by the thread that reads it, and a small step stays on one thread.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgrad.backends.cpu.form import Form, cycles_of, grains_of
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.cpu.tuning import BLOCK_ROW_BYTES, is_flat
from jitgrad.graph.node import Shape
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import STORES, Access, Buffer, Fused, Matmul, Program, kernel_of

CYCLES_PER_THREAD = 3500  # to hand a thread its tasks and see them done
CYCLES_PER_MOVED_BYTE = 0.5
CYCLES_PER_TASK = 400_000  # a thread's share is cut into tasks of this size, for the others to steal
TASKS_PER_THREAD = 8
LONGEST_TASK_CYCLES = 250_000_000  # an interrupt waits for the tasks that have begun
LINE_BYTES, OVERRUN_BYTES = 64, 512
CACHED_BYTES = 1 << 20  # a thread's own cache holds no more of an array than this

_CYCLES_PER_PACKED_VECTOR = 4
_WORTH_OF_STEALING = 0.01  # the share of its time that a matmul may give up to have twice as many tasks


class Split(NamedTuple):
    boxes: list[tuple[int, ...]]
    threads: int
    cycles: float


class Kernel(NamedTuple):
    """An instruction that is ready to run."""

    code: int  # its address
    words: Sequence[int]
    split: Split


class _Cut(NamedTuple):
    counts: list[int]  # of pieces along each kept axis
    grains: Shape
    threads: int
    cycles: float  # until the last thread ends, without handovers and moves


class _Use(NamedTuple):
    """An instruction's use of a buffer that the program changes."""

    buffer: Buffer
    strides: tuple[int, ...]  # along the kept axes
    nbytes: int
    written: bool
    writes: int = 0  # their number, if indices say where they go


def _boxes(shape: Shape, grains: Shape, counts: list[int]) -> list[tuple[int, ...]]:
    """Cuts each axis into nearly equal pieces, at multiples of its grain."""
    spans = []
    for length, grain, count in zip(shape, grains, counts):
        units = ceiling(length, grain)
        spans.append(list(itertools.pairwise([*(units * i // count * grain for i in range(count)), length])))
    return [sum(box, ()) for box in itertools.product(*spans)]


def _counts(shape: Shape, grains: Shape, tasks: int) -> list[int]:
    """Cuts outer axes first. An axis too short to share out evenly is cut fully, and the next one too."""
    counts = []
    for length, grain in zip(shape, grains):
        units = ceiling(length, grain)
        counts.append(tasks if units >= 4 * tasks or units % tasks == 0 else min(units, 4 * tasks))
        tasks = 1 if counts[-1] >= tasks else ceiling(2 * tasks, counts[-1]) if counts[-1] > 1 else tasks
    return counts


def task_count(cycles: float, threads: int) -> int:
    share = cycles / threads
    stolen = min(TASKS_PER_THREAD, int(share / CYCLES_PER_TASK)) if threads > 1 else 1
    return threads * max(1, stolen, int(share / LONGEST_TASK_CYCLES))


def _teams(cycles: float, limit: int) -> Iterator[tuple[int, int]]:
    """The numbers of threads, and of tasks, that are worth comparing."""
    yield 1, task_count(cycles, 1)
    most = min(limit, int(math.sqrt(cycles / CYCLES_PER_THREAD) * 2))
    for threads in {most, *(1 << power for power in range(most.bit_length()))} - {0, 1}:
        yield threads, task_count(cycles, threads)


def _fused_cuts(fused: Fused, form: Form, limit: int) -> Iterator[_Cut]:
    cycles = cycles_of(fused, form)
    grains = grains_of(form)
    if form.rows:  # only the last axis of a row stands for the stripes
        grains = (*grains[: -form.rows.rank], *fused.kept[-form.rows.rank : -1], 1)
    for threads, tasks in _teams(cycles, limit):
        if form.rows and math.prod(fused.kept[: -form.rows.rank]) < tasks:  # each task reads all the indices
            tasks = threads * task_count(cycles / threads, 1)
        counts = _counts(fused.kept, grains, tasks)
        threads = min(threads, math.prod(counts))
        yield _Cut(counts, grains, threads, cycles / threads)


def _matmul_cuts(matmul: Matmul, form: Form, target: Target, limit: int) -> Iterator[_Cut]:
    *batch, rows, columns = matmul.epilogue.kept
    lanes = target.lanes(matmul.dtype.itemsize)
    panel, steps = lanes * target.tile_vectors, math.prod(batch) * matmul.depth
    epilogue, most = cycles_of(matmul.epilogue, form), 1 if is_flat(matmul, target) else ceiling(columns, lanes)
    teams = _teams(steps * ceiling(columns, lanes) * rows / 2 + epilogue, limit)
    for team, tasks in ((n, n << power) for n, most in teams for power in range((most // n).bit_length())):
        outer = _counts(tuple(batch), (1,) * len(batch), tasks)
        tasks = ceiling(tasks, math.prod(outer))
        for across in range(1, min(tasks, most) + 1):
            if tasks % across and across < most:
                continue
            down = min(ceiling(tasks, across), ceiling(rows, 2))
            grain = panel if ceiling(columns, panel) % across == 0 or columns >= 4 * across * panel else lanes
            height, vectors = ceiling(rows, down), ceiling(ceiling(columns, grain), across) * grain / lanes
            vectors = min(vectors, ceiling(columns, lanes))
            # Every task fetches its own columns of `b`, and its rows of `a` again for each block of those.
            passes = math.ceil(vectors * target.vector_bytes / BLOCK_ROW_BYTES)
            each = height * vectors / 2 + _CYCLES_PER_PACKED_VECTOR * (vectors + passes * height / lanes)
            count = math.prod(outer) * down * across
            threads = min(team, count)
            cycles = (steps * each * down * across + epilogue) / count * ceiling(count, threads)
            cycles *= 1 - _WORTH_OF_STEALING * math.log2(count / threads)
            yield _Cut([*outer, down, across], (1,) * len(batch) + (2, grain), threads, cycles)


class Splitter:
    """Splits a program's instructions in order, and remembers how each buffer lies among the threads."""

    def __init__(self, program: Program, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._changing = {buffer for instruction in program.instructions for buffer in instruction.written}
        self._first_pieces: dict[Buffer, int] = {}  # the piece of each, where it was first used

    def _uses(self, instruction: Fused | Matmul) -> Iterator[_Use]:
        def use(access: Access, shape: Shape, kept: tuple[int, ...], written: bool = False) -> Iterator[_Use]:
            if access.buffer in self._changing:
                size = math.prod(length for length, stride in zip(shape, access.strides) if stride)
                yield _Use(access.buffer, kept, size * access.buffer.dtype.itemsize, written)

        fused = kernel_of(instruction)
        for step in fused.steps:
            if step.is_access:
                access = fused.operands[step.operand]
                kept = access.strides
                if fused.chunk and step.inner:  # each part takes a stretch of one reduced axis
                    kept = (fused.chunk * kept[len(fused.kept) + fused.chunked_axis], *kept[1:])
                if step.op == "scatter" and access.buffer:  # it writes once for each term, wherever that goes
                    yield _Use(access.buffer, kept, fused.size * access.buffer.dtype.itemsize, True)
                elif step.op == "put" and not any(kept) and access.memory.nbytes <= CACHED_BYTES:
                    yield _Use(access.memory, kept, access.memory.nbytes, True, fused.size)
                else:
                    yield from use(access, fused.kept + fused.reduced, kept, step.op in STORES)
        if isinstance(instruction, Matmul):
            a, b, (*batch, rows, columns) = instruction.a, instruction.b, fused.kept
            if instruction.gathered:  # as if its rows, or else its depth, were evenly spaced over what they reach
                reach = [fold.lengths[0] * abs(fold.strides[0]) for fold in instruction.gathered]
                if a.buffer in self._changing:
                    kept = (*a.strides[:-2], reach[0] // rows * (reach[0] >= reach[1]), 0)
                    yield _Use(a.buffer, kept, a.buffer.nbytes, False)
            else:
                yield from use(a, (*batch, rows, instruction.depth), (*a.strides[:-1], 0))
            yield from use(b, (*batch, instruction.depth, columns), (*b.strides[:-2], 0, b.strides[-1]))

    @staticmethod
    def _piece(use: _Use, shape: Shape, cut: _Cut) -> int:
        """The bytes from one thread's part of a buffer to the next's: zero if all threads use all of it, and the whole
        for one thread. Threads take tasks in order, so the first axis that is cut parts them."""
        for stride, length, count in zip(use.strides, shape, cut.counts):
            if count > 1:
                return abs(stride) * length // min(count, cut.threads) * use.buffer.dtype.itemsize
        return use.buffer.nbytes

    def _cycles(self, uses: list[_Use], shape: Shape, cut: _Cut) -> float:
        moved = 0.0
        for use in uses:
            piece = self._piece(use, shape, cut)
            share = min(use.nbytes / (cut.threads if piece else 1), CACHED_BYTES)
            if use.writes and not piece:  # each takes its line back from another thread
                moved += use.writes * LINE_BYTES / cut.threads
            elif use.written:
                # Prefetchers run on past the end of a short piece, and take the lines that a neighbour is writing.
                moved += share * min(1, OVERRUN_BYTES / piece) if 0 < piece < share else 0
            elif not piece or not math.isclose(self._first_pieces.get(use.buffer, piece), piece, rel_tol=0.1):
                moved += share if use.buffer.kind == "variable" else share / 2  # an update must also take it back
        return cut.cycles + CYCLES_PER_THREAD * math.log2(cut.threads) + CYCLES_PER_MOVED_BYTE * moved

    def split(self, instruction: Fused | Matmul, form: Form, lengths: Shape) -> Split:
        """The instruction has the sizes at hand. The `lengths` of its kept axes may be expressions."""
        if isinstance(instruction, Matmul):
            shape, cuts = instruction.epilogue.kept, list(_matmul_cuts(instruction, form, self._target, self._threads))
        else:
            shape, cuts = instruction.kept, list(_fused_cuts(instruction, form, self._threads))
        uses = list(self._uses(instruction))
        cut = min(cuts, key=lambda cut: self._cycles(uses, shape, cut)) if len(cuts) > 1 else cuts[0]
        for use in uses:
            if (piece := self._piece(use, shape, cut)) and 8 * use.nbytes >= use.buffer.nbytes:  # not a mere corner
                self._first_pieces.setdefault(use.buffer, piece)
        return Split(_boxes(lengths, cut.grains, cut.counts), cut.threads, cut.cycles * cut.threads)
