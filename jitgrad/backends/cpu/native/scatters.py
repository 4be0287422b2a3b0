"""Picks out the rows of a scatter that one task adds."""

from collections.abc import Iterator
from functools import partial

from jitgrad.backends.cpu.native.frame import Bounds, Frame, Index, Operand
from jitgrad.backends.cpu.native.stack import _room
from jitgrad.backends.cpu.native.tiles import prefetch
from jitgrad.backends.cpu.scatters import STRIPES
from jitgrad.backends.native.vector import INDEX, Cell, Value, cast, constant, loop, where

_RUN, _AHEAD = 512, 16  # terms
_ZERO = partial(constant, 0, INDEX)


class Stripes:
    """Lists a task's own terms before it adds them, as a branch on each would be mispredicted and stall its loads."""

    def __init__(self, frame: Frame, share: Bounds, listed: int) -> None:
        frame.word()  # the chunk, which a scatter never has
        self._length, self._shift = frame.word(), frame.word()
        self._low, self._high = (edge * STRIPES for edge in share)
        self.columns = _ZERO(), self._length
        self._is_own, self._own, *self._positions = (_room(INDEX, 1, _RUN) for _ in range(2 + listed))

    def runs(self, bounds: Bounds) -> Iterator[Bounds]:
        """A loop over stretches of the terms."""
        for start in loop(*bounds, _RUN):
            yield start, where(bounds[1] - start < _RUN, bounds[1], start + _RUN)

    def note(self, run: Bounds, terms: Index, *positions: Value) -> None:
        """Keeps the positions of some terms. The last are the scatter's own."""
        place = (positions[-1] >> self._shift & STRIPES - 1) * self._length
        is_own = cast((place >= self._low) & (place < self._high), INDEX)
        for room, value in zip((self._is_own, *self._positions), (is_own, *positions)):
            (room + (terms.first - run[0])).store(value.repeated(terms.lanes))

    def own(self, run: Bounds) -> Iterator[tuple[Index, list[Value], list[Value]]]:
        """A loop over the task's terms, with the positions of each and those of a later one."""
        found = Cell(_ZERO())
        for i in loop(_ZERO(), run[1] - run[0], unroll=4):
            (self._own + found.get()).store(i)
            found.set(found.get() + (self._is_own + i).load())
        count = found.get()
        for i in loop(_ZERO(), count):
            places = [(self._own + x).load() for x in (i, where(i + _AHEAD < count, i + _AHEAD, i))]
            present, later = ([(room + place).load() for room in self._positions] for place in places)
            yield Index(run[0] + places[0]), present, later


def fetch(operand: Operand, shift: Value, *indices: Index) -> None:
    """Rows come in an order that the processor cannot foresee."""
    prefetch(operand.addresses(shift, *(Index(x.first) for x in indices)).address)
