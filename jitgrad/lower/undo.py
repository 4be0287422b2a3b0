"""The undo log. A program that changes an array in place, and may fail after that, first notes what it overwrites.

The log is written by ordinary kernels, so no backend knows of it. After a failure, Python puts the old values back.
Where a `while` would make a log outgrow its array, the array is copied once and the log ends.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jitgrad.graph.build import BOOL, INDEX
from jitgrad.graph.symbolic import bound, derived, integer, maximum
from jitgrad.lower.layout import contiguous
from jitgrad.lower.program import (
    OUTSIDE,
    STORES,
    Access,
    Buffer,
    Check,
    Fused,
    Instruction,
    Jump,
    Matmul,
    Step,
    Undo,
    copy_of,
    is_host_call,
    kernel_of,
    whole,
)
from jitgrad.trace.storage import Storage

_SHARE = 8  # a log with no bound has an entry for one in so many elements


class _Memory:
    """Lives where a Variable would. Its pages are not touched until they are used."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._storage, self.dtype = Storage.empty(shape, dtype), dtype


def _buffer(shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
    return Buffer(-1, "variable", shape, dtype, _Memory(shape, dtype))


class _Writer:
    """Builds a kernel. Each method adds steps, and returns the number of the last."""

    def __init__(self, shape: tuple[int, ...] = (1,)) -> None:
        self.kernel = Fused((), [], [], shape)

    def step(self, op: str, dtype: np.dtype, *args: int, operand: int = -1) -> int:
        self.kernel.steps += (Step(op, dtype.name, args, operand),)
        return len(self.kernel.steps) - 1

    def constant(self, value: int) -> int:
        self.kernel.constants.append(derived(np.int64, value))
        return self.step("constant", INDEX, operand=len(self.kernel.constants) - 1)

    def access(self, op: str, access: Access, *args: int) -> int:
        self.kernel.operands.append(access)
        dtype = access.buffer.dtype if access.buffer else INDEX
        return self.step(op, dtype, *args, operand=len(self.kernel.operands) - 1)

    def at(self, op: str, buffer: Buffer, *args: int) -> int:
        return self.access(op, Access(buffer, 0, (0,) * len(self.kernel.kept)), *args)

    def clipped(self, index: int, length: int) -> int:
        for op, value in (("maximum", 0), ("minimum", length - 1), ("multiply", 1)):
            index = self.step(op, INDEX, index, self.constant(value))
        return index

    def copied(self, source: Fused, number: int) -> int:
        """A step of another kernel over the same indices, with those that it needs."""
        step = source.steps[number]
        args = [self.copied(source, arg) for arg in step.args]
        if step.is_access:
            return self.access(step.op, source.operands[step.operand], *args)
        if step.op == "constant":
            self.kernel.constants.append(source.constants[step.operand])
            return self.step("constant", np.dtype(step.dtype), operand=len(self.kernel.constants) - 1)
        return self.step(step.op, np.dtype(step.dtype), *args)


class Log:
    """The positions and the old values of what a call has overwritten in one array, in order."""

    def __init__(self, array: Buffer, entries: float, largest: int) -> None:
        size = math.prod(array.shape)
        self.array, self._is_bounded = array, entries <= size
        self._room = bound(integer(entries) if self._is_bounded else size // _SHARE + largest)
        self._positions, self._values = _buffer((self._room,), INDEX), _buffer((self._room,), array.dtype)
        self._count = _buffer((), INDEX)
        self._count.origin._storage.write(np.array(0))
        if not self._is_bounded:
            self._copy, self._is_copied = _buffer((bound(size),), array.dtype), _buffer((), BOOL)
            self._is_copied.origin._storage.write(np.array(False))

    def _noting(self, kernel: Fused, store: Step) -> list[Instruction]:
        shape, target = kernel.kept + kernel.reduced, kernel.operands[store.operand]
        note, advance = _Writer(shape), _Writer()
        position = note.access("iota", target._replace(buffer=None))
        if store.op == "store":
            old = note.access("load", target)
        else:
            shift = note.copied(kernel, store.args[-1])
            old, position = note.access("gather", target, shift), note.step("add", INDEX, position, shift)
        first = note.clipped(note.at("load", self._count), self._room - math.prod(shape) + 1)
        for buffer, value in ((self._positions, position), (self._values, old)):
            note.access("put", Access(buffer, *contiguous(shape)), value, first)
        count = advance.step("add", INDEX, advance.at("load", self._count), advance.constant(math.prod(shape)))
        advance.at("store", self._count, count)
        return [note.kernel, advance.kernel]

    def before(self, kernel: Fused, store: Step) -> list[Instruction]:
        """What has to run before a step of a kernel that writes to the array."""
        noting = self._noting(kernel, store)
        if self._is_bounded:
            return noting
        test, mark, size = _Writer(), _Writer(), math.prod(self.array.shape)
        is_over, fits = (Buffer(-1, "temporary", (), BOOL) for _ in range(2))
        test.at("store", is_over, test.at("load", self._is_copied))
        most = test.constant(self._room - math.prod(kernel.kept + kernel.reduced))
        test.at("store", fits, test.step("less_equal", BOOL, test.at("load", self._count), most))
        mark.at("store", self._is_copied, mark.step("copy", BOOL, mark.constant(1)))
        copying = copy_of(Access(self.array, 0, (1,)), self._copy, (size,)), mark.kernel, Jump(len(noting) + 1)
        choice: list[Instruction] = [Jump(len(copying) + 1, whole(fits)), *copying, *noting]
        return [test.kernel, Jump(len(choice) + 1, whole(is_over)), *choice]

    def marks(self) -> list[Buffer]:
        """What is zero while the log is empty."""
        return [self._count] if self._is_bounded else [self._count, self._is_copied]

    def roll_back(self, arguments: Sequence[np.ndarray]) -> None:
        """Puts back what a failed call has overwritten."""
        count, *is_copied = (x.origin._storage.read() for x in self.marks())
        if not (count or any(is_copied)):
            return
        array = self.array
        if array.kind == "variable":
            memory = array.origin._storage.writable()
        else:
            memory = arguments[array.number] if array.kind == "argument" else array.origin
        flat = memory.reshape(-1).view(array.dtype)
        if any(is_copied):
            flat[...] = self._copy.origin._storage.writable()[: flat.size]
        positions, first = np.unique(self._positions.origin._storage.writable()[:count], return_index=True)
        flat[positions] = self._values.origin._storage.writable()[first]
        for mark in self.marks():
            mark.origin._storage.write(np.array(0))


def _stores(instruction: Instruction, arrays: Collection[Buffer]) -> Iterator[tuple[Buffer, Fused, Step]]:
    if isinstance(instruction, Fused | Matmul):
        kernel = kernel_of(instruction)
        for step in kernel.steps:
            if step.op in STORES and (buffer := kernel.operands[step.operand].memory) in arrays:
                yield buffer, kernel, step


def _commit(instructions: Sequence[Instruction], arrays: Collection[Buffer]) -> int:
    """The first place, outside all loops and branches, after which nothing can fail. An interrupt may end a loop."""
    end = 0
    for i, x in enumerate(instructions):
        if any(buffer.kind in OUTSIDE and buffer not in arrays for buffer in x.written):
            break
        if isinstance(x, Check) or is_host_call(x) or (isinstance(x, Jump) and x.distance < 0):
            end = i + 1
    for i, x in enumerate(instructions):
        if i < end and isinstance(x, Jump):
            end = max(end, i + x.distance)
    return end


def _inserted(instructions: Sequence[Instruction], extra: dict[int, list[Instruction]]) -> list[Instruction]:
    """With further instructions before some of them. A jump lands on those."""
    starts = np.cumsum([0, *(1 + len(extra.get(i, ())) for i in range(len(instructions)))]).tolist()
    found: list[Instruction] = []
    for i, x in enumerate(instructions):
        found += extra.get(i, ())
        if isinstance(x, Jump):
            distance = starts[i + x.distance] - len(found)
            if x.closes_counted and distance != x.distance:  # all its rows share the log
                x = replace(x, rows=1)
                found[distance - 1] = replace(x, distance=1)
            x = replace(x, distance=distance)
        found.append(x)
    return found + extra.get(len(instructions), [])


def with_undo_log(instructions: list[Instruction], arrays: Collection[Buffer]) -> tuple[list[Instruction], Undo | None]:
    """Logs the writes to these arrays that a failure can follow."""
    end = _commit(instructions, arrays)
    stores = [(i, *store) for i, x in enumerate(instructions[:end]) for store in _stores(x, arrays)]
    if not stores:
        return instructions, None
    loops = [(range(i + x.distance, i), x) for i, x in enumerate(instructions) if isinstance(x, Jump)]
    entries: dict[Buffer, float] = defaultdict(int)
    largest: dict[Buffer, int] = defaultdict(int)
    for i, array, kernel, _ in stores:
        size = math.prod(kernel.kept + kernel.reduced)
        entries[array] += size * math.prod([jump.trips or math.inf for span, jump in loops if i in span])
        largest[array] = maximum(largest[array], size)
    logs = {array: Log(array, entries[array], largest[array]) for array in entries}
    clearing = _Writer()
    for mark in (mark for log in logs.values() for mark in log.marks()):
        clearing.at("store", mark, clearing.step("copy", mark.dtype, clearing.constant(0)))
    extra: dict[int, list[Instruction]] = {end: [clearing.kernel]}
    for i, array, kernel, step in stores:
        extra.setdefault(i, []).extend(logs[array].before(kernel, step))
    found = _inserted(instructions, extra)
    return found, Undo(list(logs.values()), found.index(clearing.kernel))
