"""Picks out the rows of a scatter that one task adds."""

from collections.abc import Iterator

import numpy as np

from jitgrad.backends.cpu.native.frame import Bounds, Frame, Index, Operand
from jitgrad.backends.cpu.native.streams import LINE
from jitgrad.backends.cpu.native.tiles import prefetch
from jitgrad.backends.cpu.native.words import on_stack, stretches, word
from jitgrad.backends.cpu.scatters import STRIPES
from jitgrad.backends.native.vector import INDEX, Cell, Value, builder, cast, loop, where

_RUN, _AHEAD = 512, 16  # terms


class Stripes:
    """Lists a task's own terms before it adds them, as a branch on each would be mispredicted and stall its loads."""

    def __init__(self, frame: Frame, share: Bounds, listed: int) -> None:
        frame.word()  # the chunk, which a scatter never has
        length, self._shift = frame.word(), frame.word()
        self._low, self._high = (Value(builder().sdiv((x * STRIPES).ir, length.ir), INDEX) for x in share)
        self.columns, self._count = (word(0), length), Cell(word(0))
        self._terms, *self._positions = (on_stack(INDEX, _RUN) for _ in range(1 + listed))

    def runs(self, bounds: Bounds) -> Iterator[Bounds]:
        """A loop over stretches of the terms."""
        for run in stretches(*bounds, _RUN):
            self._count.set(word(0))
            yield run

    def note(self, term: Index, position: Value) -> None:
        """Lists a term with the position that it is added at. The next overwrites one that is another task's."""
        stripe, count = position >> self._shift & STRIPES - 1, self._count.get()
        (self._terms + count).store(term.first)
        (self._positions[-1] + count).store(position)
        is_own = (stripe - self._low).view(np.uint64) < (self._high - self._low).view(np.uint64)
        self._count.set(count + cast(is_own, INDEX))

    def noted(self) -> Iterator[Index]:
        """A loop over the task's terms."""
        for place in loop(word(0), self._count.get()):
            yield Index((self._terms + place).load(), place=place)

    def keep(self, term: Index, *positions: Value) -> None:
        """The positions that a term's rows are gathered from."""
        for room, position in zip(self._positions, positions):
            (room + term.place).store(position)

    def own(self) -> Iterator[tuple[Index, list[Value], list[Value]]]:
        """As `noted`, with the positions of each term and those of a later one."""
        count = self._count.get()
        for term in self.noted():
            places = term.place, where(term.place + _AHEAD < count, term.place + _AHEAD, term.place)
            present, later = ([(room + place).load() for room in self._positions] for place in places)
            yield Index(term.first), present, later


def fetch(operand: Operand, shift: Value, *indices: Index) -> None:
    """Rows come in an order that the processor cannot foresee."""
    start = operand.addresses(shift, *(Index(x.first) for x in indices))
    for line in range(0, max(x.lanes for x in indices) * start.dtype.itemsize, LINE):
        prefetch(start.address + line)
