"""Picks out the rows of a scatter that one task adds."""

import contextlib
from collections.abc import Iterator

from llvmlite import ir

from jitgrad.backends.cpu.native.frame import Bounds, Frame, Index, Operand, vectors
from jitgrad.backends.cpu.native.streams import LINE
from jitgrad.backends.cpu.native.tiles import prefetch
from jitgrad.backends.cpu.native.words import on_stack, stretches, word
from jitgrad.backends.cpu.scatters import STRIPES
from jitgrad.backends.native.vector import I64, INDEX, Cell, Value, builder, call, constant, llvm_intrinsic, loop, where

_RUN, _AHEAD = 512, 16  # terms
_LANES, _BITS = 8, 64  # the terms that are looked at together, and that are marked in one word


class Stripes:
    """Lists a task's own terms before it adds them, as a branch on each would be mispredicted and stall its loads."""

    def __init__(self, frame: Frame, share: Bounds, listed: int) -> None:
        frame.word()  # the chunk, which a scatter never has
        length, self._shift = frame.word(), frame.word()
        self._low, self._high = (Value(builder().sdiv((x * STRIPES).ir, length.ir), INDEX) for x in share)
        self.columns, self._count, self._own = (word(0), length), Cell(word(0)), Cell(word(0))
        self._terms, *self._positions = (on_stack(INDEX, _RUN) for _ in range(1 + listed))

    def runs(self, bounds: Bounds) -> Iterator[Bounds]:
        """A loop over stretches of the terms."""
        for run in stretches(*bounds, _RUN):
            self._count.set(word(0))
            self._first = run[0]
            yield run

    def scanned(self, run: Bounds, *spacings: tuple[Operand, str]) -> Iterator[Index]:
        """A loop over vectors of terms, for `note`, in which these operands have their spacing along the terms."""
        for start, stop in stretches(*run, _BITS):
            self._own.set(word(0))
            with contextlib.ExitStack() as stack:
                for operand, spacing in spacings:
                    stack.enter_context(operand.spaced(spacing))
                yield from vectors((start, stop), _LANES)
            count = self._count.get()
            self._count.set(count + llvm_intrinsic("ctpop", self._own.get()))
            for place in loop(count, self._count.get()):
                own = self._own.get()
                lowest = Value(call("llvm.cttz.i64", I64, own.ir, constant(True, bool).ir), INDEX)
                (self._terms + place).store(start - self._first + lowest)
                self._own.set(own & own - 1)

    def note(self, terms: Index, *positions: Value) -> None:
        """Takes the positions that these terms' rows are gathered from, and last those that they are added at."""
        for room, position in zip(self._positions, positions):
            (room + (terms.first - self._first)).store(position.repeated(_LANES))
        stripes = positions[-1].repeated(_LANES) >> self._shift & STRIPES - 1
        is_own = (stripes >= self._low) & (stripes < self._high)
        bits = builder().bitcast((is_own & terms.mask if terms.mask else is_own).ir, ir.IntType(_LANES))
        self._own.set(self._own.get() | Value(builder().zext(bits, I64), INDEX) << (terms.first & _BITS - 1))

    def own(self) -> Iterator[tuple[Index, list[Value], list[Value]]]:
        """A loop over the task's terms, with the positions of each and those of a later one."""
        count = self._count.get()
        for place in loop(word(0), count):
            terms = [(self._terms + x).load() for x in (place, where(place + _AHEAD < count, place + _AHEAD, place))]
            present, later = ([(room + term).load() for room in self._positions] for term in terms)
            yield Index(self._first + terms[0]), present, later


def fetch(operand: Operand, shift: Value, *indices: Index) -> None:
    """Rows come in an order that the processor cannot foresee."""
    start = operand.addresses(shift, *(Index(x.first) for x in indices))
    for line in range(0, max(x.lanes for x in indices) * start.dtype.itemsize, LINE):
        prefetch(start.address + line)
