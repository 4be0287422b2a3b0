"""Turns a Program into tasks, each waiting only for those whose memory it touches, so that the others overlap."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from jitgrad.backends.cuda import tuning
from jitgrad.backends.cuda.launch import Launch, LibraryProduct, Matrix, Task, Work
from jitgrad.backends.cuda.source import Locate, address_of, launch_of
from jitgrad.graph.build import INDEX
from jitgrad.graph.node import Shape
from jitgrad.lower.program import (
    Access,
    Buffer,
    Check,
    Fused,
    Matmul,
    Program,
    Step,
    changes_state,
    copy_of,
    whole,
)

_CALL = "call"  # every task follows the one that begins the call
_CHECKS = "checks"  # they run in order, and before any write to a Variable


class _Ordering:
    """Collects the tasks of one graph, in program order."""

    def __init__(self, starts: list[int]) -> None:
        self.tasks: list[Task] = []
        self._starts = starts  # of the temporaries in the arena
        self._ancestors: list[int] = []  # of each task, itself included, as a set of bits
        self._writer: dict[object, int] = {}
        self._readers: dict[object, list[int]] = defaultdict(list)

    def _keys(self, things: Iterable[object]) -> Iterator[object]:
        """Temporaries may share memory, and two that do both cover the start of one of them."""
        for thing in things:
            if isinstance(thing, Buffer) and thing.kind == "temporary":
                yield from range(*(bisect.bisect_left(self._starts, thing.offset + n) for n in (0, thing.nbytes)))
            elif thing is not None:
                yield thing

    def add(self, work: Work, reads: Iterable[object], writes: Iterable[object]) -> None:
        reads, writes, number = list(self._keys(reads)), list(self._keys(writes)), len(self.tasks)
        needed = {self._writer[key] for key in (_CALL, *reads, *writes) if key in self._writer}
        needed.update(reader for key in writes for reader in self._readers[key])
        after, ancestors = [], 0
        for earlier in sorted(needed, reverse=True):  # every edge costs time at launch, so implied ones are dropped
            if not ancestors >> earlier & 1:
                after.append(earlier)
                ancestors |= self._ancestors[earlier]
        for key in reads:
            self._readers[key].append(number)
        for key in writes:
            self._writer[key], self._readers[key] = number, []
        self._ancestors.append(ancestors | 1 << number)
        self.tasks.append(Task(work, tuple(after)))


def _has_pitch(access: Access, rows: int, columns: int) -> bool:
    """Whether it is whole rows, or whole columns, that follow each other at some distance."""
    down, across = access.strides[-2:]
    return min(access.strides) >= 0 and ((across == 1 and down >= columns) or (down == 1 and across >= rows))


def _suits_library(instruction: Matmul) -> bool:
    if instruction.gathered or len(instruction.epilogue.kept) > 3:
        return False
    *_, rows, columns = instruction.epilogue.kept
    return (
        instruction.epilogue.size * instruction.depth >= tuning.LIBRARY_PRODUCTS
        and min(rows, columns, instruction.depth) >= tuning.LIBRARY_SIDE
        and _has_pitch(instruction.a, rows, instruction.depth)
        and _has_pitch(instruction.b, instruction.depth, columns)
    )


def _matrix(access: Access, locate: Locate) -> Matrix:
    *batch, down, across = access.strides
    return Matrix(address_of(access, locate), sum(batch), max(down, across), across != 1)


class Planner:
    """Gathers the tasks of one program. `locate` must also allocate the `spare` buffers that the planner makes."""

    def __init__(self, program: Program, locate: Locate, halt: int, largest_cluster: int, begin: Launch) -> None:
        self.locate, self._halt, self._largest_cluster = locate, halt, largest_cluster
        self._starts = sorted({buffer.offset for buffer in program.of_kind("temporary")})
        self._spares: dict[object, Buffer] = {}
        self._copied: set[Buffer] = set()
        self._order = _Ordering(self._starts)
        self.add(begin, [], [_CALL])

    def add(self, work: Work, reads: Iterable[object], writes: Iterable[object]) -> None:
        """`reads` and `writes` are buffers, or anything else that tasks must take turns with. None is passed over."""
        self._order.add(work, reads, writes)

    def take(self) -> list[Task]:
        """The tasks so far, for one graph. Those that follow go in the next."""
        tasks, self._order, self._copied = self._order.tasks, _Ordering(self._starts), set()
        return tasks

    def check(self, launch: Launch, check: Check) -> None:
        self.add(launch, [access.buffer for access in check.accesses], [_CHECKS])

    def answer(self, launch: Launch, scalars: set[Buffer]) -> None:
        self.add(launch, [*scalars, _CHECKS], [])

    def compute(self, instruction: Fused | Matmul) -> None:
        """Adds a generated kernel. If it scatters, no two of its threads may have one place."""
        if isinstance(instruction, Matmul) and _suits_library(instruction):
            instruction = self._by_library(instruction)
        tables = self._offsets(instruction) if isinstance(instruction, Matmul) else []
        halt, checks = (self._halt, [_CHECKS]) if changes_state(instruction) else (0, [])
        launch = launch_of(instruction, self.locate, halt, self._largest_cluster, tables)
        self.add(launch, [*(access.buffer for access in instruction.accesses), *tables, *checks], instruction.written)

    def positions(self, start: int, lengths: Shape, strides: tuple[int, ...]) -> Buffer:
        """A table of evenly spaced numbers, which each graph fills once."""
        table = self.spare(("positions", start, lengths, strides), lengths, INDEX)
        if table not in self._copied:
            self._copied.add(table)
            steps = Step("iota", INDEX.name, (), 0), Step("store", INDEX.name, (0,), 1)
            self.compute(Fused(steps, [Access(None, start, strides), whole(table)], [], lengths))
        return table

    def _offsets(self, matmul: Matmul) -> list[Buffer]:
        """To work these out in the tiles would take a division for each axis of each element."""
        size = matmul.dtype.itemsize
        return [self.positions(0, x.lengths, tuple(size * n for n in x.strides)) for x in matmul.gathered or ()]

    def spare(self, key: object, shape: Shape, dtype: np.dtype) -> Buffer:
        """Work memory at a fixed address. Tasks that ask by one key share it, and so take turns."""
        return self._spares.setdefault(key, Buffer(-1, "spare", shape, dtype))

    def fixed(self, access: Access) -> Access:
        """Only our kernels can look an address up, so what moves from call to call is copied to where it does not."""
        buffer = access.memory
        if not self.locate(buffer).base:
            return access
        if buffer not in self._copied:
            self._copied.add(buffer)
            self.compute(copy_of(whole(buffer), self.spare(buffer, buffer.shape, buffer.dtype)))
        return access._replace(buffer=self._spares[buffer])

    def _by_library(self, matmul: Matmul) -> Fused:
        """Adds the product, and returns the epilogue as a kernel that reads it."""
        fused, a, b = matmul.epilogue, self.fixed(matmul.a), self.fixed(matmul.b)
        *batch, rows, columns = shape = fused.kept
        c = whole(self.spare((shape, matmul.dtype), shape, matmul.dtype))
        matrices = (_matrix(x, self.locate) for x in (a, b, c))
        product = LibraryProduct._make([*matrices, math.prod(batch), rows, columns, matmul.depth, matmul.dtype])
        self.add(product, [a.buffer, b.buffer], [c.buffer])
        steps = tuple(Step("load", x.dtype, (), len(fused.operands)) if x.op == "product" else x for x in fused.steps)
        return replace(fused, steps=steps, operands=[*fused.operands, c])
