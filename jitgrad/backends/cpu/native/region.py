"""What the source of a region is written in.

A region returns the next row to run, or `~row` of a failure. When its cycles are spent it leaves at the top of a loop,
so that signals can be handled, and is entered there again. Whatever must last till then has a home in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.native.frame import Frame, Total, first
from jitgrad.backends.cpu.native.intrinsics import indirect_call
from jitgrad.backends.native.vector import I32, I64, INDEX, Cell, Pointer, Value, builder, call, constant, loop, when


def reduced(op: str, *terms: Value) -> Value:
    total = Total(op, terms[0].dtype.name, max(x.lanes for x in terms))
    for term in terms:
        total.include(term, first())
    return total.by_lane()


def packed(*elements: Value) -> Value:
    """A vector of them. LLVM sees through elements that have just been taken from another."""
    vector = elements[0].repeated(len(elements))
    for lane, x in enumerate(elements[1:], 1):
        vector = Value(builder().insert_element(vector.ir, x.ir, I32(lane)), x.dtype)
    return vector


def element(x: Value, lane: int) -> Value:
    return x.shuffled([lane]) if x.lanes > 1 else x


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
        self._address, self._value = Cell(constant(0, INDEX)), Cell(constant(0, dtype))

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
        self._used.set(constant(0, INDEX))

    def _record(self, stack: Value, dtype: Any) -> tuple[Pointer, Pointer]:
        address = self._field("start").load() + stack
        return Pointer(address, INDEX), Pointer(address + blocks.WORD, dtype)

    def _added(self, stack: Value, dtype: np.dtype, count: Any, row: int) -> tuple[Value, Pointer]:
        """A new stack, and the room for its values. The host has raised an error if it could not make that."""
        top = self._used.get()
        end = top + ((count * dtype.itemsize + 2 * blocks.WORD - 1) & -blocks.WORD)
        with when(end > self._field("size").load(), likely=False):
            indirect_call(self._field("grow").load(), end)
            with self._region.failing(row, end > self._field("size").load()):
                pass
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
        for i in loop(constant(0, INDEX), count):
            top, room = self._added((stacks + i).load(), values.dtype, size, row)
            _copy(room, values + i * size, size)
            (tops + i).store(top)

    def pop_rows(self, stacks: Pointer, rests: Pointer, values: Pointer, count: Value, size: Value) -> None:
        for i in loop(constant(0, INDEX), count):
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
        self._exit = builder().append_basic_block("exit")

    def homed(self, home: Pointer, changes: bool = True) -> Cell:
        cell = Cell(home.load())
        if changes:
            self._homes.append((cell, home))
        return cell

    def memory(self, dtype: str) -> Pointer:
        return Pointer((self._slots + self.word()).load(), dtype) + self.word()

    def cells(self, dtype: str, size: int) -> list[Cell]:
        return [Cell(constant(0, dtype)) for _ in range(size)]

    def loaded(self, dtype: str, size: int, changes: bool) -> list[Cell]:
        """Cells for a temporary that is also used outside."""
        start = self.memory(dtype)
        return [self.homed(start + i, changes) for i in range(size)]

    def saved(self, dtype: Any, size: int) -> list[Cell]:
        """Cells that last from one step of a loop to the next."""
        start, self._saved = self._saved, self._saved + size
        return [self.homed(Pointer((start + i).address, dtype)) for i in range(size)]

    def cursor(self, dtype: str, shared: bool) -> Cursor:
        return Cursor(self.saved(INDEX, 1)[0], dtype, self._slots + self.word() if shared else None)

    def last_write(self, dtype: str) -> LastWrite:
        return LastWrite(dtype)

    def heap(self) -> Heap:
        return Heap(self, self.word())

    def kernel(self) -> Callable[[], None]:
        row = self.word()

        def run() -> None:
            code, words, boxes, box_bytes, tasks = (_field(row, blocks.Row, x).load() for x in blocks.Row._fields[:5])
            for task in loop(constant(0, INDEX), tasks):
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

    @contextmanager
    def failing(self, number: int, failed: Value) -> Iterator[None]:
        with when(failed, likely=False):
            yield
            self._return(~(self._first + number))

    def leave(self, number: int) -> Value:
        self.label(number)
        self._return(self._first + number)
        builder().position_at_end(self._exit)
        for cell, home in self._homes:
            home.store(cell.get())
        return self._result.get()
