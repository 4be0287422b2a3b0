"""What the source of a region is written in.

A region returns the next row to run, or `~row` of a failure. When its cycles are spent it leaves at the top of a loop,
so that signals can be handled, and is entered there again. Whatever must last till then has a home in memory.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.native.frame import Frame
from jitgrad.backends.cpu.native.intrinsics import indirect_call
from jitgrad.backends.cpu.native.words import word
from jitgrad.backends.native.vector import I64, INDEX, Cell, Pointer, Value, builder, call, constant, loop, when


def gathered(*picks: tuple[Value, int]) -> Value:
    """A vector with a lane of some value in each of its own, or from one pick a scalar."""
    count, (first, lane) = len(picks), picks[0]
    if count == 1:
        return first.shuffled([lane]) if first.lanes > 1 else first
    vector = None
    for source in {id(x): x for x, _ in picks}.values():
        lanes = [lane if x is source else 0 for x, lane in picks]
        spread = source.shuffled(lanes) if source.lanes > 1 else source.repeated(count)
        blend = [i + count * (x is source) for i, (x, _) in enumerate(picks)]
        vector = vector.shuffled(blend, spread) if vector else spread
    return vector or first


def _field(address: Value, block: Any, name: str) -> Pointer:
    return Pointer(address, INDEX) + block._fields.index(name)


def _copy(target: Pointer, source: Pointer, count: Value) -> None:
    call("memcpy", I64, target.address.ir, source.address.ir, (count * source.dtype.itemsize).ir)


class Cursor:
    """A pointer that moves."""

    def __init__(self, address: Cell, dtype: str, slot: Pointer | None) -> None:
        self._address, self._dtype, self._slot = address, dtype, slot

    def get(self) -> Pointer:
        return Pointer(self._address.get(), self._dtype)

    def set(self, pointer: Pointer) -> None:
        self._address.set(pointer.address)
        if self._slot:
            self._slot.store(pointer.address)


class LastWrite:
    """The element of an array that was last written. From a register it comes some cycles sooner than from memory."""

    def __init__(self, dtype: str) -> None:
        self._address, self._value = Cell(word(0)), Cell(constant(0, dtype))

    def at(self, pointer: Pointer) -> SimpleNamespace:
        """Something to load from and store to, as the pointer is."""
        return SimpleNamespace(load=partial(self._load, pointer), store=partial(self._store, pointer))

    def _load(self, pointer: Pointer) -> Value:
        found = Cell(self._value.get())
        with when(pointer.address != self._address.get()):
            found.set(pointer.load())
        return found.get()

    def _store(self, pointer: Pointer, value: Value) -> None:
        pointer.store(value)
        self._address.set(pointer.address)
        self._value.set(value)


class Heap:
    """A record is the stack below and then the values, in whole words. A stack is the offset of its top record."""

    def __init__(self, region: "Region", block: Value) -> None:
        self._region, self._field = region, lambda name: _field(block, blocks.Heap, name)
        self._used = region.homed(self._field("used"))

    def clear(self) -> None:
        self._used.set(word(0))

    def _record(self, stack: Value, dtype: Any) -> tuple[Pointer, Pointer]:
        address = self._field("start").load() + stack
        return Pointer(address, INDEX), Pointer(address + blocks.WORD, dtype)

    def _added(self, stack: Value, dtype: np.dtype, count: Any, row: int) -> tuple[Value, Pointer]:
        """A new stack, and the room for its values. The host has raised an error if it could not make that."""
        top = self._used.get()
        end = top + ((count * dtype.itemsize + 2 * blocks.WORD - 1) & -blocks.WORD)
        with when(end > self._field("size").load(), likely=False):
            indirect_call(self._field("grow").load(), end)
            with when(end > self._field("size").load()):
                self._region.fail(row)
        self._used.set(end)
        below, values = self._record(top, dtype)
        below.store(stack)
        return top, values

    def push(self, stack: Value, values: Sequence[Value], row: int) -> Value:
        top, room = self._added(stack, values[0].dtype, len(values), row)
        for i, value in enumerate(values):
            (room + i).store(value)
        return top

    def pop(self, stack: Value, dtype: Any) -> tuple[Value, Pointer]:
        below, values = self._record(stack, dtype)
        return below.load(), values

    def push_rows(self, stacks: Pointer, tops: Pointer, values: Pointer, count: Value, size: Value, row: int) -> None:
        for i in loop(word(0), count):
            top, room = self._added((stacks + i).load(), values.dtype, size, row)
            _copy(room, values + i * size, size)
            (tops + i).store(top)

    def pop_rows(self, stacks: Pointer, rests: Pointer, values: Pointer, count: Value, size: Value) -> None:
        for i in loop(word(0), count):
            below, row = self.pop((stacks + i).load(), values.dtype)
            _copy(values + i * size, row, size)
            (rests + i).store(below)


class Region(Frame):
    """Its block is a `blocks.Region`, and `entry` is the instruction to start at."""

    def __init__(self, block: Value, slots: Value, entry: Value, scratch: Value) -> None:
        first_row, words, saved, runs = (_field(block, blocks.Region, x).load() for x in blocks.Region._fields[-4:])
        super().__init__(words, slots, entry, scratch)
        self._first, self._entry, self._saved, self._runs = (
            first_row,
            entry,
            Pointer(saved, INDEX),
            Pointer(runs, INDEX),
        )
        self._homes: list[tuple[Cell, Pointer]] = []
        self._labels: dict[int, Any] = {}
        self._cycles, self._result = self.homed(_field(block, blocks.Region, "cycles")), Cell(first_row)
        self._exit, self._end = builder().append_basic_block("exit"), builder().append_basic_block("end")

    def homed(self, home: Pointer, lanes: int = 1) -> Cell:
        cell = Cell(home.load(lanes))
        self._homes.append((cell, home))
        return cell

    def memory(self, dtype: str) -> Pointer:
        return Pointer((self._slots + self.word()).load(), dtype) + self.word()

    def cells(self, dtype: str, widths: Sequence[int]) -> list[Cell]:
        return [Cell(constant(0, dtype).repeated(lanes)) for lanes in widths]

    def _all_homed(self, start: Pointer, widths: Sequence[int]) -> list[Cell]:
        return [self.homed(start + i, lanes) for i, lanes in zip(itertools.accumulate(widths, initial=0), widths)]

    def loaded(self, dtype: str, widths: Sequence[int]) -> list[Cell]:
        """Cells for a temporary that is also used outside."""
        return self._all_homed(self.memory(dtype), widths)

    def saved(self, dtype: Any, widths: Sequence[int]) -> list[Cell]:
        """Cells that last from one step of a loop to the next."""
        start, self._saved = self._saved, self._saved + sum(widths)
        return self._all_homed(Pointer(start.address, dtype), widths)

    def cursor(self, dtype: str, shared: bool) -> Cursor:
        return Cursor(self.saved(INDEX, [1])[0], dtype, self._slots + self.word() if shared else None)

    def last_write(self, dtype: str) -> LastWrite:
        return LastWrite(dtype)

    def heap(self) -> Heap:
        return Heap(self, self.word())

    def kernel(self) -> Callable[[], None]:
        row = self.word()

        def run() -> None:
            code, words, boxes, box_bytes, tasks = (_field(row, blocks.Row, x).load() for x in blocks.Row._fields[:5])
            for task in loop(word(0), tasks):
                indirect_call(code, words, self._slots.address, boxes + task * box_bytes, self._scratch)

        return run

    def _block(self, number: int) -> Any:
        return self._labels.get(number) or self._labels.setdefault(number, builder().append_basic_block(f"at{number}"))

    def _go(self, block: Any) -> None:
        if not builder().block.is_terminated:
            builder().branch(block)

    def _return(self, row: Value) -> None:
        self._result.set(row)
        self._go(self._exit)

    def enter(self, entries: Sequence[int]) -> None:
        choice = builder().switch(self._entry.ir, self._block(0))
        for number in entries[1:]:
            choice.add_case(I64(number), self._block(number))

    def label(self, number: int) -> None:
        self._go(self._block(number))
        builder().position_at_end(self._block(number))

    def count(self, number: int) -> None:
        """For profiles: another run of the instructions from here to the next label."""
        (self._runs + number).store((self._runs + number).load() + 1)

    def jump(self, number: int, condition: Value | None) -> None:
        with when(condition or constant(True, bool)):
            self._go(self._block(number))

    def repeat(self, number: int, condition: Value | None, cycles: Value) -> None:
        with when(condition or constant(True, bool), likely=True):
            self._cycles.set(self._cycles.get() - cycles)
            with when(self._cycles.get() < 0, likely=False):
                self._return(self._first + number)
            self._go(self._block(number))

    def fail(self, number: int) -> None:
        """Nothing reads a temporary afterwards, so the cells are not saved."""
        self._result.set(~(self._first + number))
        self._go(self._end)

    def check(self, number: int, failed: Value, place: Pointer, value: Value) -> None:
        with when(failed, likely=False):
            place.store(value)
            self.fail(number)

    def leave(self, number: int) -> Value:
        self.label(number)
        self._return(self._first + number)
        builder().position_at_end(self._exit)
        for cell, home in self._homes:
            home.store(cell.get())
        self._go(self._end)
        builder().position_at_end(self._end)
        return self._result.get()
