"""Lays the temporaries out in one arena. Two share memory only if no instruction lies in both their lifetimes."""

import bisect
import itertools
import math
from collections import OrderedDict, defaultdict

from jitgrad.graph.sizes import Size
from jitgrad.graph.symbolic import Symbolic, hint
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Buffer, Jump, Program

ALIGNMENT = 256  # suits cache lines and a GPU's memory transactions


def padded(nbytes: int) -> int:
    """The room that a buffer of this size takes."""
    return ceiling(nbytes, ALIGNMENT) * ALIGNMENT


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # the start and end of each, in order, and no two adjacent

    def take(self, size: int) -> int:
        for i, (start, end) in enumerate(self.holes):
            if end - start >= size or end == self.size:
                self.holes[i : i + 1] = [(start + size, end)] if start + size < end else []
                break
        else:
            start = self.size
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        i = bisect.bisect(self.holes, (start, end))
        if i < len(self.holes) and self.holes[i][0] == end:
            end = self.holes.pop(i)[1]
        if i and self.holes[i - 1][1] == start:
            i -= 1
            start = self.holes.pop(i)[0]
        self.holes.insert(i, (start, end))


class _Recycler:
    """Holds freed blocks back for buffers of the same size, up to a limit in all.

    Threads cut equal buffers alike, so each then writes over memory that is in its own cache, and not in another's.
    """

    def __init__(self, limit: int) -> None:
        self.arena, self._limit, self._held = _Arena(), limit, 0
        self._starts: OrderedDict[int, list[int]] = OrderedDict()  # by size; the size last freed is last

    def take(self, size: int) -> int:
        if self._starts.get(size):
            self._held -= size
            return self._starts[size].pop()
        return self.arena.take(size)

    def release(self, start: int, size: int) -> None:
        if size > self._limit // 2:
            return self.arena.release(start, start + size)
        self._starts.setdefault(size, []).append(start)
        self._starts.move_to_end(size)
        self._held += size
        while self._held > self._limit:
            length, starts = self._starts.popitem(last=False)
            self._held -= length * len(starts)
            for each in starts:
                self.arena.release(each, each + length)


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """The first and the last instruction at which each temporary must keep its memory."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for i, instruction in enumerate(program.instructions):
        for buffer, _, _ in instruction.accesses:
            if buffer and buffer.kind == "temporary":
                first.setdefault(buffer, i)
                last[buffer] = i
    # What crosses the edge of a loop lives through all of it. Inner loops end first.
    for end, instruction in enumerate(program.instructions):
        if isinstance(instruction, Jump) and instruction.distance < 0:
            start = end + instruction.distance
            inside = {x.buffer for within in program.instructions[start : end + 1] for x in within.accesses}
            for buffer in first.keys() & inside:
                if first[buffer] < start or last[buffer] > end:
                    first[buffer], last[buffer] = min(first[buffer], start), max(last[buffer], end)
    return {buffer: (first[buffer], last[buffer]) for buffer in first}


def _measured(nbytes: Size) -> tuple[Size, int]:
    """A unit, and the room that a buffer takes for each one. A fixed size has the unit 1."""
    if type(nbytes) is not Symbolic:
        return 1, padded(nbytes)
    terms = {monomial: factor for monomial, factor in nbytes.terms.items() if monomial or factor > 0}
    common = math.gcd(*terms.values())
    unit = nbytes.symbols.polynomial(terms) // common
    if common % ALIGNMENT == 0 or common > 8 * ALIGNMENT:
        return unit, padded(common)
    return ceiling(unit, ALIGNMENT), common * ALIGNMENT


def plan_arena(program: Program, smallest_reused: int, held_back: int) -> None:
    """Numbers the buffers, and sets the offsets of the temporaries and the size of the arena.

    Temporaries that grow alike with the symbols have a part of the arena to themselves, so one plan suits all sizes.
    """
    for number, buffer in enumerate(program.buffers):
        buffer.number = number
    born, ending = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in _lifetimes(program).items():
        born[first].append(buffer)
        ending[last].append(buffer)
    parts: dict[Size, _Recycler] = {}
    placed: dict[Buffer, tuple[Size, int, int]] = {}
    for i in range(len(program.instructions)):
        for buffer in born[i]:
            unit, room = _measured(buffer.nbytes)
            part = parts.get(unit) or parts.setdefault(unit, _Recycler(held_back // max(hint(unit), 1)))
            placed[buffer] = unit, part.take(room), room
        for buffer in ending[i]:
            if hint(buffer.nbytes) >= smallest_reused:
                parts[placed[buffer][0]].release(*placed[buffer][1:])
    *starts, program.arena_bytes = itertools.accumulate([unit * x.arena.size for unit, x in parts.items()], initial=0)
    start_of = dict(zip(parts, starts))
    for buffer, (unit, offset, _) in placed.items():
        buffer.offset = start_of[unit] + unit * offset
