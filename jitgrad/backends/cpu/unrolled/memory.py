"""Where a region keeps its arrays, and which scalars each holds at the present point of the code.

A small temporary is in registers, unless something finds it by address. One that lasts beyond a block, the instructions
between two labels, has cells. Any other array is in memory, where a load gives what the block has stored.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jitgrad.backends.cpu.source import as_word
from jitgrad.backends.cpu.unrolled.scalars import Address, Code, Loads, Scalar, Stores
from jitgrad.graph.sizes import Shape
from jitgrad.graph.symbolic import Symbolic, derived, has_symbols, pin
from jitgrad.lower.layout import positions
from jitgrad.lower.program import OUTSIDE, Access, Buffer, Fused, Jump, Matmul, Program, kernel_of

MOST_HELD = 144  # elements
_FEWEST_IN_VECTORS = 6  # a shorter carry is quicker as scalars, which wait for no shuffle
_INDEXED = ("gather", "put", "scatter")

Place = tuple[Address, int]


class Head:
    """The declarations at the start of a region's source, and the words that they read."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.words: list[Any] = []
        self.saved_words = 0
        self._names: dict[Hashable, str] = {}

    def declared(self, key: Hashable, letter: str, source: str, *words: Any, saves: int = 0) -> str:
        if key not in self._names:
            self._names[key] = f"{letter}{len(self._names)}"
            self.lines.append(f"{self._names[key]} = region.{source}")
            self.words += words
            self.saved_words += saves
        return self._names[key]

    def constant(self, value: np.generic) -> str:
        source = f"constant({value.dtype.name!r})"
        if type(value) is Symbolic:
            return self.declared(id(value), "c", source, as_word(value))
        if value in (0, 1, -1):
            return f"constant({value.item()}, {value.dtype.name!r})"
        return self.declared((value.dtype, value.tobytes()), "c", source, as_word(value))


def _steps(x: Any) -> Iterator[tuple[Any, Buffer | None]]:
    """The steps of an instruction that have an operand, each with its buffer."""
    if isinstance(x, Fused | Matmul):
        yield from ((step, kernel_of(x).operands[step.operand].buffer) for step in kernel_of(x).steps if step.is_access)


def _objects(scalars: Sequence[Scalar], shape: Shape) -> np.ndarray:
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)


class Memory:
    """Of the span's instructions, `called` numbers those that have kernels, and `labels` those that start blocks."""

    def __init__(
        self,
        program: Program,
        span: range,
        called: Container[int],
        labels: Container[int],
        code: Code,
        head: Head,
        lanes: int,
    ) -> None:
        self._code, self._head, self._lanes = code, head, lanes
        self._instructions = own = program.instructions[span.start : span.stop]
        self._starts = {y.row: y.start.memory for x in program.instructions if isinstance(x, Jump) for y in x.cursors}
        self._cursors = {y.row for x in own if isinstance(x, Jump) for y in x.cursors}
        self._loops = [
            range(i + x.distance, i + 1) for i, x in enumerate(own) if isinstance(x, Jump) and x.distance < 0
        ]
        self._outside = {x.buffer for i, y in enumerate(program.instructions) if i not in span for x in y.accesses}
        self._written = {self._array(buffer) for x in own for buffer in x.written}
        self._in_calls = {y.buffer for i, x in enumerate(own) if i in called for y in x.accesses}
        indexed = [(step.op, buffer) for x in own for step, buffer in _steps(x) if step.op in _INDEXED]
        self._addressed = {*self._in_calls, *(x for _, x in indexed), *map(self._starts.get, self._cursors)}
        self.piecewise = {self._array(x) for op, x in indexed if x and op != "gather"}
        self._forwarded = self._recurrent(called)
        self._uses: dict[Buffer | None, list[int]] = defaultdict(list)
        for i, instruction in enumerate(own):
            for access in instruction.accesses:
                self._uses[access.buffer].append(i)
        self._blocks = list(itertools.accumulate(i in labels for i in range(len(own))))
        self._held: dict[Buffer, np.ndarray | None] = {}
        self._cells: list[tuple[str, np.ndarray, tuple[Scalar, ...]]] = []  # each, its part of `_held`, and what it had
        self._stored: dict[Hashable, tuple[Address, dict[int, Scalar]]] = {}  # by array
        self._fixed: dict[Address, Loads] = {}
        self._loaded: dict[tuple[Loads, int], Scalar] = {}

    def _array(self, buffer: Buffer) -> Hashable:
        """The caller's arrays may overlap, and a cursor is a part of its array."""
        while buffer in self._starts:
            buffer = self._starts[buffer]
        return OUTSIDE if buffer.kind in OUTSIDE else buffer

    def _recurrent(self, called: Container[int]) -> set[Buffer | None]:
        """The arrays of which a step is apt to read the element last written, and that nothing writes unseen.

        The test for that is a branch, which positions that come from data would often mispredict.
        """
        found: dict[str, set[Buffer | None]] = defaultdict(set)
        for i, x in enumerate(self._instructions if self._loops else ()):
            if isinstance(x, Fused) and x.size == 1 and i not in called:
                for step, buffer in _steps(x):
                    found[step.op].add(buffer)
                    if step.op == "gather" and step.dtype.startswith(("int", "uint")):
                        return set()
            else:
                found["unseen"].update(x.written, [y.start.buffer for y in x.cursors] if isinstance(x, Jump) else ())
        written = found["put"] | found["scatter"]
        return (written & (found["gather"] | found["scatter"])) - found["unseen"] - found["store"] - self._cursors

    def pointer(self, buffer: Buffer, offset: int = 0) -> str:
        if buffer not in self._cursors:
            return self._head.declared((buffer, offset), "x", f"memory({buffer.dtype.name!r})", buffer.number, offset)
        distance = self._head.constant(derived(np.int64, offset)) if type(offset) is Symbolic else offset
        return f"({self.cursor(buffer)}.get() + {distance})"

    def cursor(self, row: Buffer) -> str:
        """One that a called kernel uses also keeps its slot up to date."""
        shared = row in self._in_calls
        return self._head.declared(row, "s", f"cursor({row.dtype.name!r}, {shared})", *[row.number] * shared, saves=1)

    def _widths(self, buffer: Buffer, size: int) -> list[int]:
        """The lanes of each of its cells. They are vectors, along its rows, if its writers make vectors."""
        writers = [x for i in set(self._uses[buffer]) if buffer in (x := self._instructions[i]).written]
        is_wide = all(isinstance(x, Fused | Matmul) and math.prod(kernel_of(x).kept) > 2 for x in writers)
        if buffer.dtype.kind != "f" or size < _FEWEST_IN_VECTORS or not is_wide:
            return [1] * size
        row = pin(buffer.shape[-1]) if buffer.shape[-1] > 2 else size
        return [min(self._lanes, row - i) for i in range(0, row, self._lanes)] * (size // row)

    def _from_cells(self, buffer: Buffer, size: int, first: int, last: int) -> np.ndarray:
        widths, dtype, held = self._widths(buffer, size), buffer.dtype.name, np.empty(size, object)
        if buffer in self._outside:
            name = self._head.declared(buffer, "t", f"loaded({dtype!r}, {widths})", buffer.number, 0)
        elif any(first < x.stop and last >= x.start and not (first in x and last in x) for x in self._loops):
            name = self._head.declared(buffer, "t", f"saved({dtype!r}, {widths})", saves=size)
        else:
            name = self._head.declared(buffer, "t", f"cells({dtype!r}, {widths})")
        for i, (start, lanes) in enumerate(zip(itertools.accumulate(widths, initial=0), widths)):
            held[start : start + lanes] = values = self._code.statement(f"{name}[{i}].get()", dtype=dtype, lanes=lanes)
            self._cells.append((f"{name}[{i}]", held[start : start + lanes], values))
        return held

    def _registers(self, buffer: Buffer) -> np.ndarray | None:
        """Its elements, unless it is in memory."""
        if buffer not in self._held:
            size, first, last = math.prod(buffer.shape), self._uses[buffer][0], self._uses[buffer][-1]
            is_shared = buffer in self._outside and not (self._loops and buffer in self._written)
            if buffer.kind != "temporary" or buffer in self._addressed or is_shared or size > MOST_HELD:
                self._held[buffer] = None
            elif buffer in self._outside or self._blocks[first] != self._blocks[last]:
                self._held[buffer] = self._from_cells(buffer, pin(size), first, last)
            else:
                self._held[buffer] = self._code.full((pin(size),), 0, buffer.dtype)
        return self._held[buffer]

    def end_block(self) -> None:
        for cell, held, before in self._cells:
            if tuple(held) != before:
                self._code.statement(f"{cell}.set({{}})", tuple(held))
        for kept in (self._cells, self._held, self._stored):
            kept.clear()

    def overwritten(self, buffers: Sequence[Buffer]) -> None:
        """By code that does not go through `store`."""
        for buffer in buffers:
            self._stored.pop(self._array(buffer), None)

    def _places(self, access: Access, shape: Shape, shifts: np.ndarray | None) -> Iterator[Place]:
        """An offset in a large array is a word, as sizes are."""
        buffer, offset, strides = access.memory, access.offset, access.strides
        is_small = not has_symbols([offset, *buffer.shape]) and math.prod(buffer.shape) <= MOST_HELD
        for index in np.ndindex(shape):
            terms = list(map(operator.mul, index, strides))
            start = offset * (not is_small) + sum(x for x in terms if type(x) is Symbolic)
            position = offset * is_small + sum(x for x in terms if type(x) is not Symbolic)
            shift = None if shifts is None else shifts.item(index)
            if shift and shift.known is not None:
                start, position = (
                    (start, position + int(shift.known)) if is_small else (start + int(shift.known), position)
                )
                shift = None
            yield Address(self.pointer(buffer, start), self._array(buffer), shift), position

    def _last_write(self, buffer: Buffer, place: Place) -> tuple[str, Scalar]:
        """Source that stands for an element, and its one argument."""
        (pointer, _, shift), position = place
        name = self._head.declared(("last", buffer), "w", f"last_write({buffer.dtype.name!r})")
        return f"{name}.at({pointer} + {position} + {{}})", shift or self._code.constant(np.int64(0))

    def _load(self, buffer: Buffer, place: Place, points: dict[Address, Loads]) -> Scalar:
        address, position = place
        if address.shift and buffer in self._forwarded:
            source, shift = self._last_write(buffer, place)
            return self._code.statement(f"{source}.load()", shift, dtype=buffer.dtype.name)[0]
        written, values = self._stored.get(address.array, (None, {}))
        if written == address and position in values:
            return values[position]
        may_change = address.array in self._written and not buffer.constant
        is_fixed = bool(self._loops) and not (may_change or address.shift or buffer in self._cursors)
        if address not in (points := self._fixed if is_fixed else points):
            self._code.items.append(points.setdefault(address, Loads(address, is_fixed)))
        if (key := (points[address], position)) not in self._loaded:
            self._loaded[key] = Scalar("load", buffer.dtype.name, (address.shift,) if address.shift else (), key)
        return self._loaded[key]

    def _positions(self, access: Access, shape: Shape) -> np.ndarray:
        return positions(shape, [pin(x) if n > 1 else 0 for x, n in zip(access.strides, shape)], pin(access.offset))

    def load(self, access: Access, shape: Shape, shifts: np.ndarray | None = None) -> np.ndarray:
        buffer = access.memory
        if (held := self._registers(buffer)) is not None:
            return held[self._positions(access, shape)]
        is_table = buffer.constant and not has_symbols(buffer.shape) and math.prod(buffer.shape) <= MOST_HELD
        if is_table and shifts is None and buffer.origin.dtype == buffer.dtype:
            values = buffer.origin.ravel()[self._positions(access, shape)]
            return _objects(list(map(self._code.constant, values.flat)), shape)
        points: dict[Address, Loads] = {}
        return _objects([self._load(buffer, x, points) for x in self._places(access, shape, shifts)], shape)

    def _store(self, buffer: Buffer, place: Place, value: Scalar) -> None:
        (address, position), items = place, self._code.items
        if buffer in self._forwarded:
            source, shift = self._last_write(buffer, place)
            self._code.statement(f"{source}.store({{}})", shift, value)
            self.overwritten([buffer])
            return
        if not (isinstance(last := items[-1], Stores) and last.address == address):
            items.append(last := Stores(address, {}))
        if self._stored.get(address.array, (None,))[0] != address:
            self._stored[address.array] = address, {}
        last.values[position] = self._stored[address.array][1][position] = value

    def store(self, access: Access, values: np.ndarray, shifts: np.ndarray | None = None, adds: bool = False) -> None:
        """Where places repeat, it goes through them in order."""
        if (held := self._registers(access.memory)) is not None:
            held[self._positions(access, values.shape)] = values
            return
        for place, value in zip(self._places(access, values.shape, shifts), values.flat):
            total = self._code("add", self._load(access.memory, place, {}), value).item() if adds else value
            self._store(access.memory, place, total)
