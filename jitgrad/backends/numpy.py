"""The reference backend: each step of each instruction is one NumPy call on strided views.

Every buffer is allocated once, so the calls are bound once, and a run copies the arguments in and makes the calls.
"""

import math
import operator
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends import interface
from jitgrad.backends.interrupts import interrupt_deferred
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.sizes import Shape
from jitgrad.lower.layout import positions
from jitgrad.lower.program import Access, Buffer, Check, Fused, Jump, Matmul, Program, Routine
from jitgrad.lower.tuning import Tuning
from jitgrad.trace.inputs import clean_array

TUNING = Tuning(shares_memory=False, stores_steps=True)
as_argument = clean_array


def _masked_load(flat: np.ndarray, places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.where(wanted, flat[np.where(wanted, places, 0)], flat.dtype.type(0))


def _into(out: np.ndarray, function: Callable[..., Any], *args: Any) -> None:
    out[...] = function(*args)


def _where(out: np.ndarray, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    out[...] = b
    np.copyto(out, a, where=condition)


def _check(check: Check, failed: np.ndarray, value: np.ndarray) -> None:
    if failed:
        raise check.failure.exception(int(value))


def _routine(routine: Routine, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    for output, value in zip(
        outputs, PRIMITIVES[routine.name].evaluate(*inputs, outputs=(), **routine.options), strict=True
    ):
        output[...] = value


class Workspace:
    """Calls are bound to their memory, so the traces of a function share none."""


class Executable(interface.Executable):
    """A program as lists of NumPy calls."""

    def __init__(self, program: Program, workspace: Workspace | None = None) -> None:
        super().__init__(program)
        self._locks: dict[int, Any] = defaultdict(threading.Lock)  # by process, as a fork may copy one that is held
        more = sum(x.nbytes for x in program.buffers if x.kind in ("argument", "captured", "result"))
        with interface.memory_for(program, more):
            self._plan(program)
        more += sum(array.nbytes for arrays in self._spare.values() for array in arrays)
        with interface.memory_for(program, more):  # only now are the values between steps known
            self.nbytes = program.arena_bytes + more

    def _plan(self, program: Program) -> None:
        self._arena = np.empty(program.arena_bytes, np.uint8)
        self._memory = [self._allocate(buffer) for buffer in program.buffers]
        self._spare: dict[tuple[Shape, str], list[np.ndarray]] = defaultdict(list)  # for the values between steps
        self._calls: list[list[Callable[[], Any]]] = []  # for each instruction
        for instruction in program.instructions:
            self._calls.append([])
            if isinstance(instruction, Check):
                self._call(_check, instruction, self._view(instruction.failed, ()), self._view(instruction.value, ()))
            elif isinstance(instruction, Routine):
                inputs = list(map(self._view, instruction.inputs, instruction.shapes))
                self._call(_routine, instruction, inputs, list(map(self._view, instruction.outputs, instruction.made)))
            elif isinstance(instruction, Matmul):
                self._bind(instruction.epilogue, instruction)
            elif isinstance(instruction, Fused):
                self._bind(instruction)
        self._first_write = program.commit

    def _allocate(self, buffer: Buffer) -> np.ndarray:
        if buffer.kind == "variable":
            return buffer.origin._storage.host
        if buffer.kind == "temporary":
            return np.ndarray(buffer.shape, buffer.dtype, self._arena, buffer.offset)
        return np.array(buffer.origin, order="C") if buffer.constant else np.empty(*buffer.outer)

    def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        self._calls[-1].append(partial(function, *args, **options))

    def _view(self, access: Access, shape: Shape) -> np.ndarray:
        """NumPy refuses a view that reaches outside its buffer, so this backend also checks the lowering."""
        memory, strides = self._memory[access.memory.number], [stride * access.itemsize for stride in access.strides]
        return np.ndarray(shape, access.memory.dtype, memory, access.offset * access.itemsize, strides)

    def _room(self, shape: Shape, dtype: str) -> np.ndarray:
        spare = self._spare[shape, dtype]
        return spare.pop() if spare else np.empty(shape, dtype)

    def _left_side(self, matmul: Matmul) -> np.ndarray:
        a, shape = matmul.a, (*matmul.epilogue.kept[:-1], matmul.depth)
        if not matmul.gathered:
            return self._view(a, shape)
        rows, depth = matmul.gathered
        a = a._replace(strides=a.strides[:-2] + rows.strides + depth.strides)
        windows, matrix = self._view(a, shape[:-2] + rows.lengths + depth.lengths), self._room(shape, matmul.dtype.name)
        self._call(np.copyto, matrix.reshape(windows.shape), windows)
        self._spare[shape, matmul.dtype.name].append(matrix)
        return matrix

    def _map(self, op: str, dtype: str, args: list[np.ndarray]) -> np.ndarray:
        function, out = PRIMITIVES[op].evaluate, self._room(np.broadcast_shapes(*(x.shape for x in args)), dtype)
        if isinstance(function, np.ufunc):
            self._call(function, *args, out=out)
        elif op == "where":
            self._call(_where, out, *args)
        else:
            self._call(_into, out, function, *args)
        return out

    def _indexed(
        self, access: Access, spanned: Shape, shift: np.ndarray, shape: Shape
    ) -> tuple[np.ndarray, np.ndarray]:
        """A buffer as one row, and an array of this shape that each run fills with the positions to use in it."""
        at = np.empty(shape, np.int64)
        self._call(np.add, positions(spanned, access.strides, access.offset), shift, out=at)
        return self._memory[access.memory.number].reshape(-1).view(access.memory.dtype), at

    def _bind(self, fused: Fused, matmul: Matmul | None = None) -> None:
        shape, steps = fused.kept + fused.reduced, fused.steps
        values: list[Any] = []
        owned: dict[int, np.ndarray] = {}
        stores = []
        # A kernel reads before it writes, so the stores come last.
        last_use = {arg: i for i, step in enumerate(steps) for arg in step.args}
        last_use |= {step.args[0]: len(steps) for step in steps if step.op == "store"}

        def release(now: int, still_read: Sequence[int] = ()) -> None:
            for arg in [arg for arg in owned if last_use[arg] <= now and arg not in still_read]:
                self._spare[owned[arg].shape, steps[arg].dtype].append(owned.pop(arg))

        for i, (op, dtype, numbers, operand, _) in enumerate(steps):
            args = [values[arg] for arg in numbers]
            access = fused.operands[operand] if steps[i].is_access else Access(None, 0, ())
            spanned = tuple(length if stride else 1 for length, stride in zip(shape, access.strides))
            # A map may work in place. `where` first copies its last input, so it can take only that one's memory.
            release(i, numbers[:2] if op == "where" else () if steps[i].maps else numbers)
            value: Any = None
            if steps[i].maps:
                value = owned[i] = self._map(op, dtype, args)
            elif steps[i].reduces:
                value = owned[i] = self._room(fused.kept + (1,) * len(fused.reduced), dtype)
                axes = tuple(range(len(fused.kept), len(shape)))
                self._call(_into, value, PRIMITIVES[op].evaluate, np.broadcast_to(args[0], shape), axes)
            elif op == "product":
                assert matmul
                value = owned[i] = self._room(shape, dtype)
                b = self._view(matmul.b, (*shape[:-2], matmul.depth, shape[-1]))
                self._call(np.matmul, self._left_side(matmul), b, out=value)
            elif op == "constant":
                value = np.array(fused.constants[operand])
            elif op == "iota":
                value = positions(spanned, access.strides, access.offset)
            elif op == "edge":
                value = positions(spanned, access.strides, access.offset) >= 0
            elif op == "masked_load":  # only a program that was lowered for the CPU has these two
                value = owned[i] = self._room(np.broadcast_shapes(spanned, args[0].shape), dtype)
                flat = self._view(Access(access.buffer, 0, (1,)), (math.prod(access.memory.shape),))
                at = positions(value.shape, access.strides, access.offset)
                self._call(_into, value, _masked_load, flat, at, args[0])
            elif op == "load":
                value = self._view(access, spanned)
                if any(step.op == "store" and step.args[0] == i for step in steps):  # another store may change it
                    view, value = value, owned.setdefault(i, self._room(spanned, dtype))
                    self._call(np.copyto, value, view)
            elif op == "store":
                stores.append((self._view(access, spanned), args[0]))
            elif op == "gather":
                flat, at = self._indexed(access, spanned, args[-1], np.broadcast_shapes(spanned, args[-1].shape))
                value = owned[i] = self._room(at.shape, dtype)
                self._call(np.take, flat, at, out=value)
            else:
                flat, at = self._indexed(access, spanned, args[-1], shape)
                self._call(np.add.at if op == "scatter" else operator.setitem, flat, at, args[0])
            values.append(value)
        for target, value in stores:
            self._call(np.copyto, target, value)
        release(len(steps))

    def _walk(self, number: int, stop: int, record: np.ndarray | None) -> None:
        while number < stop:
            start = time.perf_counter()
            for call in self._calls[number]:
                call()
            if record is not None:
                record[number] += time.perf_counter() - start, 1
            jump = self.program.instructions[number]
            taken = isinstance(jump, Jump) and (not jump.condition or self._view(jump.condition, ()) == jump.when)
            number += jump.distance if isinstance(jump, Jump) and taken else 1

    def timed(self, *arguments: np.ndarray) -> np.ndarray:
        record = np.zeros((len(self._calls), 2))
        self.run(*arguments, record=record)
        return record

    def run(self, *arguments: np.ndarray, record: np.ndarray | None = None) -> list[Any]:
        with self._locks[os.getpid()], np.errstate(all="ignore"):
            results = []
            for buffer, memory in zip(self.program.buffers, self._memory):
                if buffer.kind in ("argument", "captured") and not buffer.constant:
                    memory[...] = arguments[buffer.number] if buffer.kind == "argument" else buffer.origin
                elif buffer.kind == "variable":
                    buffer.origin._storage.writable()
                elif buffer.kind == "result":
                    results.append(memory)
            self._walk(0, self._first_write, record)
            if self._first_write < len(self._calls):
                with interrupt_deferred():
                    self._walk(self._first_write, len(self._calls), record)
            return [result.copy() if result.ndim else result[()] for result in results]
