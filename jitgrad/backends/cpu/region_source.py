"""Writes the source of a region, in the words of `native.region`, and lists the words that it reads."""

import math
import textwrap
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu import target
from jitgrad.backends.cpu.unrolled.costs import cycles_in_region, is_stack_routine
from jitgrad.backends.cpu.unrolled.instructions import unroll
from jitgrad.backends.cpu.unrolled.memory import Head, Memory
from jitgrad.backends.cpu.unrolled.packing import Packer
from jitgrad.backends.cpu.unrolled.scalars import Code, Scalar
from jitgrad.graph.symbolic import derived, pin
from jitgrad.lower.program import Access, Check, Jump, Program, Routine


class Called(NamedTuple):
    """Stands for the address of an instruction's row."""

    number: int


class HeapOf(NamedTuple):
    """Stands for the address of a heap's block."""

    heap: Hashable


class TooLongError(Exception):
    """A region has more scalars than it was allowed."""


class RegionSource:
    """In the source, `x` is memory, `t` the cells of a temporary, `s` a cursor, `c` a constant, `n` a count of steps to
    take, `k` a kernel to call, `h` a heap and `v` a value. Constants and long lengths are words, so code is shared.

    `called` numbers the instructions that are not unrolled, from the start of the span.
    """

    def __init__(
        self, program: Program, span: range, called: Collection[int], counts: bool = False, most: float = math.inf
    ) -> None:
        self.span, self.called, self._instructions = span, called, program.instructions[span.start : span.stop]
        jumps = {i: x for i, x in enumerate(self._instructions) if isinstance(x, Jump)}
        labels = {0, *(i + 1 for i in jumps), *(i + x.distance for i, x in jumps.items())}
        self.labels = sorted(labels - {len(span)})
        self.entries = sorted({0, *(i + x.distance for i, x in jumps.items() if x.distance < 0)})
        code, head, lanes = Code(), Head(), target.current().lanes(8)
        self._code, self._head, self._memory = code, head, Memory(program, span, called, labels, code, head, lanes)
        code.statement(f"region.enter({self.entries})")
        for i, instruction in enumerate(self._instructions):
            if i in labels:
                self._memory.end_block()
                code.forget()
                code.statement(f"region.label({i})" + f"\nregion.count({i})" * counts)
            self._instruction(i, instruction)
            if code.count > most:
                raise TooLongError
        self._memory.end_block()
        code.statement(f"return region.leave({len(span)})")
        packer = Packer(code, lanes, head.constant, self._memory.piecewise)
        self.lines = [*head.lines, *packer.head, *packer.lines]
        self.words: list[int | Called | HeapOf] = head.words
        self.saved_words = head.saved_words

    def __str__(self) -> str:
        return "def kernel(region):\n" + textwrap.indent("\n".join(self.lines), "    ") + "\n"

    def unrolls(self, number: int) -> bool:
        """Whether one of the program's instructions is in this source, and so needs no kernel."""
        i = number - self.span.start
        return number in self.span and (i not in self.called or is_stack_routine(self._instructions[i]))

    def _scalar(self, access: Access) -> Scalar:
        return self._memory.load(access._replace(strides=(0,)), (1,))[0]

    def _pointer(self, access: Access) -> str:
        return self._memory.pointer(access.memory, access.offset)

    def _jump(self, i: int, jump: Jump) -> None:
        write, head, label = self._code.statement, self._head, i + jump.distance
        tested = [self._scalar(jump.condition)] if jump.condition else []
        condition = "~" * (not jump.when) + "{}" if tested else None
        self._memory.end_block()
        if jump.counted:
            key = "steps", label if jump.distance < 0 else i + 1
            steps = head.declared(key, "n", "saved('int64', [1])[0]", saves=1)
            for row, start, step, _ in jump.cursors:
                cursor = self._memory.cursor(row)
                if jump.distance > 0:
                    write(f"{cursor}.set({self._pointer(start)})")
                else:
                    write(f"{cursor}.set({cursor}.get() + {head.constant(derived(np.int64, step))})")
            if jump.distance > 0:
                write(f"{steps}.set({head.declared(('trips', i), 'c', 'word()', jump.trips)})")
                return
            write(f"{steps}.set({steps}.get() - 1)")
            condition = f"{steps}.get() > 0"
        if jump.distance > 0:
            write(f"region.jump({label}, {condition})", *tested)
        else:
            cycles = math.ceil(sum(map(cycles_in_region, self._instructions[label : i + 1])))
            write(
                f"region.repeat({label}, {condition}, {head.declared(('cycles', i), 'c', 'word()', cycles)})", *tested
            )

    def _check(self, i: int, check: Check) -> None:
        source = f"region.check({i}, {{}}, {self._pointer(check.value)}, {{}})"
        self._code.statement(source, self._scalar(check.failed), self._scalar(check.value))

    def _stack(self, i: int, routine: Routine) -> None:
        write, memory, key = self._code.statement, self._memory, HeapOf(routine.options["heap"])
        heap = self._head.declared(key, "h", "heap()", key)
        if routine.name == "clear":
            write(f"{heap}.clear()")
            return
        pushes, (stacks, *given), (following, *taken) = routine.name == "push", routine.inputs, routine.outputs
        (values,), count = given or taken, math.prod(routine.shapes[0])
        size = math.prod((routine.shapes if pushes else routine.made)[1]) // count
        if i in self.called:
            arrays = ", ".join(map(self._pointer, (stacks, following, values)))
            sizes = ", ".join(self._head.declared(("size", n), "c", "word()", n) for n in (count, size))
            write(f"{heap}.{routine.name}_rows({arrays}, {sizes}{f', {i}' * pushes})")
            memory.overwritten(routine.written)
            return
        size, dtype = pin(size), values.memory.dtype.name
        for each in range(count):
            stack, row = self._scalar(Access(stacks.buffer, stacks.offset + each, (0,))), values.offset + each * size
            if pushes:
                source = f"{heap}.push({{}}, [{', '.join(['{}'] * size)}], {i})"
                top = write(source, stack, *memory.load(Access(values.buffer, row, (1,)), (size,)), dtype="int64")
            else:
                write(f"below, row = {heap}.pop({{}}, {dtype!r})", stack)
                popped = [write(f"(row + {place}).load()", dtype=dtype)[0] for place in range(size)]
                memory.store(Access(values.buffer, row, (1,)), np.array(popped))
                top = write("below", dtype="int64")
            memory.store(Access(following.buffer, each, (0,)), np.array(top))

    def _instruction(self, i: int, x: Any) -> None:
        if is_stack_routine(x):
            self._stack(i, x)
        elif i in self.called:
            self._code.statement(f"{self._head.declared(Called(i), 'k', 'kernel()', Called(self.span[i]))}()")
            self._memory.overwritten(x.written)
        elif isinstance(x, Jump | Check):
            (self._jump if isinstance(x, Jump) else self._check)(i, x)  # type: ignore[arg-type]
        else:
            unroll(self._code, self._memory, x)
