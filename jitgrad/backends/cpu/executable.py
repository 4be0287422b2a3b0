"""Makes the builtin functions that check a call's arguments and guards, and enter a program's table."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends import interface
from jitgrad.backends.cpu import blocks, loader, patterns, pool
from jitgrad.backends.cpu.form import is_external
from jitgrad.backends.cpu.guards import guard_rows
from jitgrad.backends.cpu.regions import regions
from jitgrad.backends.cpu.resizer import Resizer
from jitgrad.backends.cpu.table import Table
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.backends.interface import Signature
from jitgrad.graph.node import describe
from jitgrad.graph.symbolic import hint
from jitgrad.lower.program import Fused, Matmul, Program
from jitgrad.trace.guards import Guard
from jitgrad.trace.inputs import clean_array
from jitgrad.trace.pages import keep_freed_pages

_GIL_CYCLES = 200_000  # a shorter call keeps the GIL, since winning it back can take milliseconds
_METH_FASTCALL = 0x80
_NEW_FROM_DESCR, _FROM_ARRAY, _ARRAY_RETURN = 94, 109, 76  # places in NumPy's C API, which are fixed by its ABI

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_numpy_api = _capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]


class _Call(NamedTuple):
    address: int  # of a `blocks.Call`
    kept: blocks.Words


@functools.cache
def _method() -> tuple[int, blocks.Words]:
    """The address of the entry's PyMethodDef, and what keeps it valid. Racing threads may each get their own."""
    kept = blocks.Words()
    name = kept.data(np.frombuffer(b"run\0", np.uint8))
    return kept.block([name, loader.load("entry"), _METH_FASTCALL, 0]), kept


class Executable(interface.Executable):
    """A program whose every call is one native call."""

    MOST_FAST_PATHS = 64  # one that does not match costs some tens of nanoseconds
    RESIZES = True

    def __init__(self, program: Program, workspace: Workspace | None = None) -> None:
        super().__init__(program)
        workspace = workspace or Workspace()
        self._arena_bytes, reused, sources = hint(program.arena_bytes), workspace.filled, regions(program)

        def table() -> Table:
            kept = Resizer(program, workspace) if program.symbols else blocks.Words()
            with interface.memory_for(kept.at_hand(program), 0, reused):
                return Table(program, sources, workspace, kept)

        self._table = loader.planned(table)
        self.nbytes, at_hand = self._table.kept.nbytes, self._table.kept.at_hand(program)
        with interface.memory_for(at_hand, self.nbytes, reused):  # only now is the kernels' own memory known
            workspace.reserve(self._arena_bytes)
        keep_freed_pages(sum(x.nbytes for x in at_hand.of_kind("result")))
        self._storages = [buffer.origin._storage for buffer in program.of_kind("variable")]
        self._results = patterns.of_results(program.of_kind("result"), self._table.result_shapes)
        self._symbol_count = len(program.symbols.symbols) if program.symbols else 0
        arguments = patterns.of_arrays(program.of_kind("argument"), self._symbol_count)
        self._plain = self._call(arguments, self._results, [])
        self._plain_entry = self.entry([self._plain])
        self._enter: interface.Entry = interface.decline  # until the first run

    def _prepare(self) -> None:
        for storage in self._storages:
            storage.writable()
        pool.shared.grow(self._table.threads)
        workspace = self._table.workspace
        workspace.filled = max(workspace.filled, self._arena_bytes)
        self._enter = self._plain_entry

    def run(self, *arguments: Any) -> Sequence[Any]:
        """Arrays with the program's shapes and dtypes need no `as_argument`, whatever their strides."""
        results = self._enter(arguments, None)
        if results is NotImplemented:
            self._prepare()
            count = len(arguments) - self._symbol_count
            arguments, sizes = tuple(map(clean_array, arguments[:count])), arguments[count:]
            results = self._enter(arguments + sizes, None)
        if results is NotImplemented:
            expected = [describe(*x.outer) for x in self.program.of_kind("argument")]
            raise TypeError(f"the program takes {expected}, not {[describe(x.shape, x.dtype) for x in arguments]}")
        return results

    def timed(self, *arguments: np.ndarray) -> np.ndarray:
        return self._table.timed(lambda: self.run(*arguments))

    def fast_path(self, signature: Signature) -> _Call:
        arguments = patterns.of_call(signature.structure, signature.parameters, signature.places)
        return self._call(arguments, patterns.of_output(signature.output, self._results), signature.guards)

    @staticmethod
    def entry(paths: Sequence[_Call]) -> interface.Entry:
        functions = (_numpy_api[i] for i in (_NEW_FROM_DESCR, _FROM_ARRAY, _ARRAY_RETURN))
        start = blocks.Entry(0, len(paths), loader.load("run_rows"), id(NotImplemented), id(Exception), *functions)
        words, (method, definition) = np.array([*start, *(x.address for x in paths)], np.int64), _method()
        return _new_builtin(method, (words, tuple(paths), definition), None)

    def direct_call(self) -> tuple[int, int]:
        """The first two arguments of `native.entry.direct`. They are valid as long as this object."""
        self._prepare()
        self._table.stage()
        return self._plain.address, loader.load("run_rows")

    def _call(self, arguments: Sequence[patterns.Tree], output: patterns.Tree, guards: Sequence[Guard]) -> _Call:
        kept, table = blocks.Words(), self._table
        flags = [storage.state for storage in self._storages]
        on_host = [Guard("bytes", flag, flag.ctypes.data, bytes(flag.nbytes)) for flag in flags]
        given, sources = patterns.rows(kept, arguments)
        lists = given, patterns.rows(kept, [output])[0], guard_rows(kept, [*guards, *on_host])
        words = [word for rows in lists for word in (kept.block(rows), len(rows))]
        # SciPy takes the GIL to warn, and would wait for ever in a worker if the caller kept it.
        kernels = [x.epilogue if isinstance(x, Matmul) else x for x in self.program.instructions]
        may_warn = any(is_external(step) for x in kernels if isinstance(x, Fused) for step in x.steps)
        words += (
            table.address,
            may_warn or table.most_cycles > _GIL_CYCLES,
            bool(table.staged),
            kept.object(table.on_stop),
            kept.block(sources),
        )
        return _Call(kept.block(blocks.Call._make(words)), kept)
