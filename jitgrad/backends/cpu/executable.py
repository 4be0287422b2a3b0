"""Makes the builtin function that checks a call's arguments and guards, and enters a program's table."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitgrad.backends import interface, preparing
from jitgrad.backends.cpu import blocks, loader, pool
from jitgrad.backends.cpu.guards import guard_rows
from jitgrad.backends.cpu.table import Table
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.backends.interface import Dynamic, Static
from jitgrad.graph.node import Shape
from jitgrad.lower.program import Program
from jitgrad.trace.guards import Guard

_GIL_CYCLES = 200_000  # a shorter call keeps the GIL, since winning it back can take milliseconds
_METH_FASTCALL = 0x80
_NEW_FROM_DESCR, _ARRAY_RETURN = 94, 76  # places in NumPy's C API, which are fixed by its ABI

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_numpy_api = _capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]


@functools.cache
def _method() -> tuple[int, blocks.Words]:
    """The address of the entry's PyMethodDef, and what keeps it valid. Racing threads may each get their own."""
    kept = blocks.Words()
    name = kept.data(np.frombuffer(b"run\0", np.uint8))
    return kept.block([name, loader.load("entry"), _METH_FASTCALL, 0]), kept


def _array(kept: blocks.Words, shape: Shape, dtype: np.dtype) -> tuple[int, int, int]:
    return kept.object(dtype), len(shape), kept.block(shape)


def _expected(kept: blocks.Words, parameters: Sequence[Dynamic | Static]) -> Iterator[blocks.Parameter]:
    slots = itertools.count()
    for parameter in parameters:
        if isinstance(parameter, Static):
            yield blocks.Parameter(blocks.STATIC, kept.object(parameter.value), 0, 0, 0, 0)
            continue
        is_scalar = issubclass(parameter.kind, float | np.generic)
        form, kind = (blocks.SCALAR, parameter.kind) if is_scalar else (blocks.ARRAY, np.ndarray)
        yield blocks.Parameter(form, kept.object(kind), next(slots), *_array(kept, parameter.shape, parameter.dtype))


class Executable(interface.Executable):
    """A program whose every call is one native call."""

    def __init__(self, program: Program, workspace: Workspace | None = None) -> None:
        super().__init__(program)
        workspace = workspace or Workspace()
        reused = workspace.filled
        with interface.memory_for(program, 0, reused), preparing:
            self._table = Table(program, workspace)
        self.nbytes = self._table.kept.nbytes
        with interface.memory_for(program, self.nbytes, reused):  # only now is the kernels' own memory known
            workspace.reserve(program.arena_bytes)
        self._storages = [buffer.origin._storage for buffer in program.of_kind("variable")]
        self._parameters = [Dynamic(np.ndarray, buffer.shape, buffer.dtype) for buffer in program.of_kind("argument")]
        self._direct = blocks.Words()  # what the blocks of `direct_call` point to
        self._enter = self._builtin(self._parameters, [], single=False)

    def _prepare(self) -> None:
        for storage in self._storages:
            storage.bring_home()
        for copy, array in self._table.staged:
            copy[...] = array
        pool.shared.grow(self._table.threads)
        workspace = self._table.workspace
        workspace.filled = max(workspace.filled, self.program.arena_bytes)

    def run(self, *arguments: np.ndarray) -> Sequence[Any]:
        self._prepare()
        return self._enter(*arguments)

    def timed(self, *arguments: np.ndarray) -> np.ndarray:
        with self._table.clock.running():
            self.run(*arguments)
        return self._table.clock.timings()

    def shortcut(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        if self._table.staged:
            return interface.decline
        return self._builtin(parameters, [*guards, *self._on_host()], single)

    def _on_host(self) -> list[Guard]:
        flags = [storage.on_device.view(np.uint8)[None] for storage in self._storages]
        return [Guard("bytes", flag, None, np.zeros_like(flag)) for flag in flags]

    def direct_call(self) -> np.ndarray:
        """The block that `native.entry.direct` takes. It is valid as long as this object."""
        self._prepare()
        return self._call(self._direct, self._parameters, self._on_host(), single=False)

    def _builtin(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        kept, (method, definition) = blocks.Words(), _method()
        return _new_builtin(method, (self._call(kept, parameters, guards, single), kept, self._table, definition), None)

    def _call(
        self, kept: blocks.Words, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> np.ndarray:
        table, expected, watches = self._table, list(_expected(kept, parameters)), guard_rows(kept, guards)
        results = [blocks.Result(x.number, *_array(kept, x.shape, x.dtype)) for x in self.program.of_kind("result")]
        call = blocks.Call(
            parameters=kept.block(expected),
            parameter_count=len(expected),
            guards=kept.block(watches),
            guard_count=len(watches),
            results=kept.block(results),
            result_count=len(results),
            single=single,
            rows=table.rows,
            row_count=len(self.program.instructions),
            threads=table.threads,
            slots=table.slots,
            scratch=table.scratch,
            pool=pool.shared.address,
            workspace=table.workspace.address,
            arena_slot=table.arena_slot,
            placings=table.placings,
            placing_count=table.placing_count,
            releases_gil=table.most_cycles > _GIL_CYCLES,
            autotuner=table.autotuner,
            clock=table.clock.address,
            on_failure=kept.object(table.on_stop),
            declined=id(NotImplemented),
            array_type=id(np.ndarray),
            new_array=_numpy_api[_NEW_FROM_DESCR],
            as_scalar=_numpy_api[_ARRAY_RETURN],
        )
        return np.array(call, np.int64)
