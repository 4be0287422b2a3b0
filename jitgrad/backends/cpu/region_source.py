"""Writes the source of a region, in the words of `native.region`, and lists the words that it reads."""

import itertools
import math
import operator
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu.regions import MOST_UNROLLED, cycles_in_region, is_stack_routine, is_unrolled, lanes_of
from jitgrad.backends.cpu.source import as_word
from jitgrad.backends.passes import Writer, expression
from jitgrad.graph.sizes import Shape
from jitgrad.graph.symbolic import Symbolic, derived
from jitgrad.lower.program import STORES, Access, Buffer, Check, Fused, Jump, Program, Routine

Index = tuple[int, ...]


class Called(NamedTuple):
    """Stands for the address of an instruction's row."""

    number: int


class HeapOf(NamedTuple):
    """Stands for the address of a heap's block."""

    heap: Hashable


def _indices(shape: Shape) -> Iterator[Index]:
    return itertools.product(*map(range, shape))


def _packs(fused: Fused) -> Iterator[list[Index]]:
    """The kept indices, in groups that share a vector. Each fills a whole one."""
    indices, lanes = list(_indices(fused.kept)), lanes_of(fused)
    while indices:
        while lanes > len(indices):
            lanes //= 2
        yield indices[:lanes]
        del indices[:lanes]


class RegionSource:
    """In the source, `x` is memory, `t` a small temporary in registers, `s` a cursor, `c` a constant, `n` a count of
    steps to take, `k` a kernel to call and `h` a heap. Sizes and constants are words, so that programs share code."""

    def __init__(self, program: Program, span: range, counts: bool = False) -> None:
        self._instructions, self._start = program.instructions[span.start : span.stop], span.start
        self.words: list[int | Called | HeapOf] = []
        self._head, self._write, self._names = Writer(), Writer(), dict[Hashable, str]()
        self._values = itertools.count()
        jumps = {i: x for i, x in enumerate(self._instructions) if isinstance(x, Jump)}
        self._loops = [range(i + x.distance, i + 1) for i, x in jumps.items() if x.distance < 0]
        self._cursors = {cursor.row for x in jumps.values() for cursor in x.cursors}
        self._outside = {x.buffer for i, y in enumerate(program.instructions) if i not in span for x in y.accesses}
        self._written = {buffer for x in self._instructions for buffer in x.written}
        self._addressed = set(self._in_memory())
        self._forwarded = self._recurrent()
        self._uses: dict[Buffer | None, list[int]] = {}
        for i, instruction in enumerate(self._instructions):
            for access in instruction.accesses:
                self._uses.setdefault(access.buffer, []).append(i)
        self.entries = sorted({0, *(loop.start for loop in self._loops)})
        labels = {0, *(i + 1 for i in jumps), *(i + x.distance for i, x in jumps.items())}
        self.labels = sorted(labels - {len(span)})
        self._write(f"region.enter({self.entries})")
        for i, instruction in enumerate(self._instructions):
            if i in labels:
                self._write(f"region.label({i})", *[f"region.count({i})"] * counts)
            self._instruction(i, instruction)
        self._write(f"return region.leave({len(span)})")

    def __str__(self) -> str:
        return "def kernel(region):\n" + textwrap.indent(f"{self._head}{self._write}", "    ")

    @property
    def saved_words(self) -> int:
        """Enough room for all that it may hold in registers."""
        return MOST_UNROLLED * len(self._names)

    def _in_memory(self) -> Iterator[Buffer | None]:
        """The buffers that something finds by address."""
        for x in self._instructions:
            if not is_unrolled(x):
                yield from (access.buffer for access in x.accesses)
            elif isinstance(x, Fused):
                yield from (
                    x.operands[step.operand].buffer for step in x.steps if step.op in ("gather", "put", "scatter")
                )
            elif isinstance(x, Jump):
                yield from (cursor.start.buffer for cursor in x.cursors)

    def _recurrent(self) -> set[Buffer | None]:
        """The arrays of which a step is apt to read the element last written, and that nothing writes unseen.

        The test for that is a branch, which positions that come from data would often mispredict.
        """
        found: dict[str, set[Buffer | None]] = defaultdict(set)
        for x in self._instructions:
            if isinstance(x, Fused) and x.size == 1:
                for step in (step for step in x.steps if step.is_access):
                    found[step.op].add(x.operands[step.operand].buffer)
                    if step.op == "gather" and step.dtype.startswith(("int", "uint")):
                        return set()
            else:
                found["unseen"].update(x.written, [y.start.buffer for y in x.cursors] if isinstance(x, Jump) else ())
        written = found["put"] | found["scatter"]
        return (written & (found["gather"] | found["scatter"])) - found["unseen"] - found["store"] - self._cursors

    def _declared(self, key: Hashable, letter: str, source: str, *words: int | Called | HeapOf) -> str:
        if key not in self._names:
            self._names[key] = f"{letter}{len(self._names)}"
            self._head(f"{self._names[key]} = region.{source}")
            self.words += words
        return self._names[key]

    def _constant(self, value: np.generic) -> str:
        if type(value) is Symbolic:
            return self._declared(id(value), "c", f"constant({value.dtype.name!r})", as_word(value))
        if value in (0, 1, -1):
            return f"constant({value.item()}, {value.dtype.name!r})"
        return self._declared((value.dtype, value.tobytes()), "c", f"constant({value.dtype.name!r})", as_word(value))

    def _distance(self, n: int) -> str:
        return self._constant(derived(np.int64, n)) if type(n) is Symbolic else str(n)

    def _memory(self, buffer: Buffer, offset: int = 0) -> str:
        """A pointer."""
        if buffer in self._cursors:
            return f"({self._cursor(buffer)}.get() + {self._distance(offset)})"
        return self._declared((buffer, offset), "x", f"memory({buffer.dtype.name!r})", buffer.number, offset)

    def _cursor(self, row: Buffer) -> str:
        """One that a called kernel uses also keeps its slot up to date."""
        shared = row in self._addressed
        return self._declared(row, "s", f"cursor({row.dtype.name!r}, {shared})", *[row.number] * shared)

    def _registers(self, buffer: Buffer) -> str | None:
        size, (first, *_, last) = math.prod(buffer.shape), self._uses[buffer][:1] + self._uses[buffer]
        if buffer.kind != "temporary" or size > MOST_UNROLLED or buffer in self._addressed:
            return None
        shape = f"{buffer.dtype.name!r}, {size}"
        if buffer in self._outside:
            return self._declared(buffer, "t", f"loaded({shape}, {buffer in self._written})", buffer.number, 0)
        lasts = any(first < x.stop and last >= x.start and not (first in x and last in x) for x in self._loops)
        return self._declared(buffer, "t", f"{'saved' if lasts else 'cells'}({shape})")

    def _load(self, access: Access, position: int = 0) -> str:
        if cells := self._registers(access.memory):
            return f"{cells}[{access.offset + position}].get()"
        return f"({self._memory(access.memory, access.offset)} + {self._distance(position)}).load()"

    def _store(self, access: Access, position: int, value: str) -> str:
        if cells := self._registers(access.memory):
            return f"{cells}[{access.offset + position}].set({value})"
        return f"({self._memory(access.memory, access.offset)} + {self._distance(position)}).store({value})"

    def _value(self, source: str) -> str:
        self._write(f"{(name := f'v{next(self._values)}')} = {source}")
        return name

    def _fused(self, fused: Fused) -> None:
        """As in any kernel, the stores come after all the loads."""
        stores: list[str] = []
        along = list(_indices(fused.reduced))
        for pack in _packs(fused):
            values: dict[tuple[int, Index], str] = {}
            for i, step in enumerate(fused.steps):
                for rest in along if step.inner else [()]:
                    args = [values.get((arg, rest)) or values.get((arg, ()), "") for arg in step.args]
                    if step.reduces:
                        terms = [values.get((step.args[0], each), args[0]) for each in along]
                        values[i, rest] = self._value(f"reduced({step.op!r}, {', '.join(terms)})")
                    elif step.maps:
                        source = expression(step.op, *args)
                        values[i, rest] = self._value(
                            f"cast({source}, {step.dtype!r})" if step.op == "copy" else source
                        )
                    elif step.op == "constant":
                        values[i, rest] = self._constant(fused.constants[step.operand])
                    else:
                        parts = self._accesses(step.op, fused.operands[step.operand], [x + rest for x in pack], args)
                        if step.op in STORES:
                            stores += parts
                        else:
                            values[i, rest] = self._value(
                                f"packed({', '.join(parts)})" if len({*parts}) > 1 else parts[0]
                            )
        self._write(*stores)

    def _accesses(self, op: str, access: Access, indices: Sequence[Index], args: Sequence[str]) -> list[str]:
        """One for each lane."""
        lanes = [[f"element({x}, {lane})" for x in args] for lane in range(len(indices))] if indices[1:] else [args]
        return [self._access(op, access, index, own) for index, own in zip(indices, lanes)]

    def _access(self, op: str, access: Access, index: Index, args: Sequence[str]) -> str:
        position = sum(map(operator.mul, index, access.strides))
        if op == "iota":
            return self._constant(derived(np.int64, access.offset + position))
        if op in ("load", "store"):
            return self._store(access, position, *args) if args else self._load(access, position)
        place = f"({self._memory(access.memory, access.offset)} + {self._distance(position)} + {args[-1]})"
        if access.buffer in self._forwarded:
            place = (
                f"{self._declared(('last', access.buffer), 'w', f'last_write({access.memory.dtype.name!r})')}.at{place}"
            )
        value = f"{place}.load() + {args[0]}" if op == "scatter" else args[0]
        return f"{place}.load()" if op == "gather" else f"{place}.store({value})"

    def _jump(self, i: int, jump: Jump) -> None:
        write, target = self._write, i + jump.distance
        condition = jump.condition and "~" * (not jump.when) + self._load(jump.condition)
        if jump.counted:
            steps = self._declared(("steps", target if jump.distance < 0 else i + 1), "n", "saved('int64', 1)[0]")
            for row, start, step, _ in jump.cursors:
                cursor = self._cursor(row)
                if jump.distance > 0:
                    write(f"{cursor}.set({self._memory(start.memory, start.offset)})")
                else:
                    write(f"{cursor}.set({cursor}.get() + {self._constant(derived(np.int64, step))})")
            if jump.distance > 0:
                return write(f"{steps}.set({self._declared(('trips', i), 'c', 'word()', jump.trips)})")
            write(f"{steps}.set({steps}.get() - 1)")
            condition = f"{steps}.get() > 0"
        if jump.distance > 0:
            return write(f"region.jump({target}, {condition})")
        cycles = math.ceil(sum(map(cycles_in_region, self._instructions[target : i + 1])))
        return write(f"region.repeat({target}, {condition}, {self._declared(('cycles', i), 'c', 'word()', cycles)})")

    def _check(self, i: int, check: Check) -> None:
        with self._write.block(f"with region.failing({i}, {self._load(check.failed)})"):
            self._write(f"{self._memory(check.value.memory, check.value.offset)}.store({self._load(check.value)})")

    def _stack(self, i: int, routine: Routine) -> None:
        heap = self._declared(HeapOf(routine.options["heap"]), "h", "heap()", HeapOf(routine.options["heap"]))
        if routine.name == "clear":
            return self._write(f"{heap}.clear()")
        pushes, (stacks, *given), (following, *taken) = routine.name == "push", routine.inputs, routine.outputs
        (values,), count = given or taken, math.prod(routine.shapes[0])
        size = math.prod((routine.shapes if pushes else routine.made)[1]) // count
        if not is_unrolled(routine):
            arrays = ", ".join(self._memory(x.memory, x.offset) for x in (stacks, following, values))
            sizes = ", ".join(self._declared(("size", n), "c", "word()", n) for n in (count, size))
            return self._write(f"{heap}.{routine.name}_rows({arrays}, {sizes}{f', {i}' * pushes})")
        for each in range(count):
            places, stack = range(each * size, (each + 1) * size), self._load(stacks, each)
            if pushes:
                row = ", ".join(self._load(values, place) for place in places)
                self._write(self._store(following, each, f"{heap}.push({stack}, [{row}], {i})"))
            else:
                self._write(f"below, row = {heap}.pop({stack}, {values.memory.dtype.name!r})")
                self._write(*(self._store(values, x, f"(row + {x - places.start}).load()") for x in places))
                self._write(self._store(following, each, "below"))
        return None

    def _instruction(self, i: int, x: Any) -> None:
        if is_stack_routine(x):
            self._stack(i, x)
        elif not is_unrolled(x):
            self._write(f"{self._declared(Called(i), 'k', 'kernel()', Called(self._start + i))}()")
        elif isinstance(x, Fused):
            self._fused(x)
        else:
            (self._jump if isinstance(x, Jump) else self._check)(i, x)
