"""The reference backend: runs each step of each instruction as one NumPy call on strided views."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.backends import interface
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS
from jitgrad.graph.evaluate import reduce
from jitgrad.graph.node import Shape
from jitgrad.lower.expand import Tuning
from jitgrad.lower.program import Access, Buffer, Check, Fused, Matmul, Program
from jitgrad.trace.inputs import clean_array

TUNING = Tuning()
as_argument = clean_array

Memory = list[np.ndarray]  # by buffer number


def _view(memory: Memory, access: Access, shape: Shape) -> np.ndarray:
    """NumPy refuses a view that reaches outside its buffer, so this backend also checks the lowering."""
    assert access.buffer
    dtype = access.buffer.dtype
    strides = [stride * dtype.itemsize for stride in access.strides]
    return np.ndarray(shape, dtype, memory[access.buffer.number], access.offset * dtype.itemsize, strides)


def _positions(access: Access, shape: Shape) -> Any:
    return access.offset + sum(i * stride for i, stride in zip(np.indices(shape, sparse=True), access.strides))


def _run_fused(memory: Memory, fused: Fused, product: np.ndarray | None = None) -> None:
    shape = fused.kept + fused.reduced
    last_use = {arg: i for i, step in enumerate(fused.steps) for arg in step.args}
    values: dict[int, Any] = {}
    stores = []
    for i, step in enumerate(fused.steps):
        args = [values[arg] for arg in step.args]
        if step.op in ELEMENTWISE:
            values[i] = np.asarray(ELEMENTWISE[step.op].function(*args)).astype(step.dtype, copy=False)
        elif step.op in REDUCTIONS:
            axes = tuple(range(len(fused.kept), len(shape)))
            values[i] = reduce(step.op, np.broadcast_to(args[0], shape), axes).astype(step.dtype, copy=False)
        elif step.op in ("constant", "product"):
            values[i] = fused.constants[step.operand] if step.op == "constant" else product
        else:
            access = fused.operands[step.operand]
            spanned = tuple(length if stride else 1 for length, stride in zip(shape, access.strides))
            if step.op == "load":
                values[i] = _view(memory, access, spanned)
            elif step.op == "store":
                stores.append((_view(memory, access, spanned), args[0]))
            elif access.buffer is None:
                values[i] = _positions(access, shape)
            else:
                flat, at = memory[access.buffer.number].reshape(-1), _positions(access, shape) + args[-1]
                if step.op == "gather":
                    values[i] = flat[at]
                else:
                    np.add.at(flat, at, args[0])
        for arg in step.args:
            if last_use[arg] == i:
                values.pop(arg, None)
    # A kernel reads before it writes, so a loaded view must not change under a later store.
    for target, value in [(target, value if value.base is None else value.copy()) for target, value in stores]:
        target[...] = value


def _run_matmul(memory: Memory, matmul: Matmul) -> None:
    *batch, rows, columns = matmul.epilogue.kept
    a = _view(memory, matmul.a, (*batch, rows, matmul.depth))
    b = _view(memory, matmul.b, (*batch, matmul.depth, columns))
    _run_fused(memory, matmul.epilogue, a @ b)


class Executable(interface.Executable):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._arena = np.empty(program.arena_bytes, np.uint8)
        self._lock = threading.Lock()

    def _memory(self, buffer: Buffer, arguments: Sequence[np.ndarray]) -> np.ndarray:
        if buffer.kind == "argument":
            return arguments[buffer.number]
        if buffer.kind == "captured":
            return clean_array(buffer.origin)
        if buffer.kind == "variable":
            buffer.origin._storage.bring_home()
            return buffer.origin._storage.host
        if buffer.kind == "temporary":
            return np.ndarray(buffer.shape, buffer.dtype, self._arena, buffer.offset)
        return np.empty(buffer.shape, buffer.dtype)

    def run(self, *arguments: np.ndarray) -> list[Any]:
        with self._lock, np.errstate(all="ignore"):
            memory = [self._memory(buffer, arguments) for buffer in self.program.buffers]
            for instruction in self.program.instructions:
                if isinstance(instruction, Check):
                    if _view(memory, instruction.failed, ()):
                        raise instruction.failure.exception(int(_view(memory, instruction.value, ())))
                elif isinstance(instruction, Matmul):
                    _run_matmul(memory, instruction)
                else:
                    _run_fused(memory, instruction)
        results = (memory[buffer.number] for buffer in self.program.of_kind("result"))
        return [result if result.ndim else result[()] for result in results]
