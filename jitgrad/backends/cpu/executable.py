"""Turns a Program into the table that the native runner walks, and into a builtin function that enters it."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.backends import interface, preparing, progress
from jitgrad.backends.cpu import attention, blocks, host, loader, loops, pool, source, target, tasks, tuning
from jitgrad.backends.cpu.clock import Clock
from jitgrad.backends.cpu.form import Form, form_of
from jitgrad.backends.cpu.watches import watches_of
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.backends.interface import Dynamic, Static
from jitgrad.errors import error
from jitgrad.graph.attention import OUTPUTS as ATTENTION
from jitgrad.lower.program import Access, Check, Fused, Jump, Matmul, Program, Routine, changes_state, is_host_call
from jitgrad.trace.guards import Guard

_GIL_CYCLES = 200_000  # a shorter call keeps the GIL, since winning it back can take milliseconds
_ROW_CYCLES = 50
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
    kept, entry = blocks.Words(), loader.load("entry")
    kept.object(entry)
    name = kept.data(np.frombuffer(b"run\0", np.uint8))
    return kept.block([name, entry.address, _METH_FASTCALL, 0]), kept


def _slot(access: Access) -> int:
    assert access.buffer
    return access.buffer.number


def _wave(split: tasks.Split) -> int:
    """The tasks to run between two chances for signals to be handled, or zero for all."""
    waves = int(split.cycles / split.threads / (2 * tasks.LONGEST_TASK_CYCLES))
    return tuning.ceiling(len(split.boxes), waves * split.threads) * split.threads if waves > 1 else 0


def epilogue_of(matmul: Matmul, width: int) -> tuple[Access, Form]:
    """How the epilogue reads a tile of this width, and the form of its kernel."""
    tile = Access(None, 0, (0,) * (len(matmul.a.strides) - 2) + (width, 1))
    return tile, form_of(matmul.epilogue, target.current(), tile)


class _Table:
    """The rows of a program, and the memory that they work in."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        self.kept = kept = blocks.Words()
        self.workspace = workspace
        self._lent = blocks.Words()  # memory that belongs to others
        self.staged: list[tuple[np.ndarray, np.ndarray]] = []  # clean copies of awkward captured arrays
        self._splitter = tasks.Splitter(program, target.current(), pool.shared.limit)
        self.clock = Clock(program, kept)
        counted = loops.Loops(program, kept, pool.shared.limit, self._kernel, self.clock.address)
        self.arena_slot, placings = counted.slot_count, []
        addresses = [0] * (self.arena_slot + 1)
        for buffer in program.buffers:
            if buffer.kind == "temporary":
                placings.append(blocks.Move(buffer.number, self.arena_slot, buffer.offset))
            elif buffer.kind == "variable":
                addresses[buffer.number] = self._lent.data(buffer.origin._storage.host)
            elif buffer.kind == "captured":
                addresses[buffer.number] = self._readable(buffer.origin, buffer.dtype)
        self.slots, self.placings, self.placing_count = kept.block(addresses), kept.block(placings), len(placings)
        multiplies = any(isinstance(instruction, Matmul | Routine) for instruction in program.instructions)
        self.scratch = workspace.scratch if multiplies else 0

        self.longest = 0.0  # the cycles that loops may add
        rows: list[blocks.Row] = []
        self.host_calls: dict[int, host.HostCall] = {}  # by row
        self.cycles, polled, writing = 0.0, 0.0, False
        reached = []  # the cycles before each row
        kernels: dict[int, loops.Kernel] = {}
        for instruction in progress.compiling(program.instructions):
            reached.append(self.cycles)
            self.cycles += _ROW_CYCLES
            if is_host_call(instruction):
                charge = functools.partial(self.clock.charge, len(rows))
                self.host_calls[len(rows)] = host.HostCall(instruction, self.slots, charge)
                rows.append(blocks.Row(0, kept.block(host.stop_for(instruction)), 0, 0, 0, 0, False))
                continue
            if isinstance(instruction, Check | Jump):
                test = self._test(instruction, reached)
                if isinstance(instruction, Jump) and instruction.counted and instruction.distance < 0:
                    rows.append(counted.close(rows, kernels, test.cycles))
                else:
                    rows.append(blocks.Row(0, kept.block(test), 0, 0, 0, 0, False))
                continue
            code, words, split = kernels[len(rows)] = self._kernel(instruction)
            self.cycles += split.cycles
            # Once a Variable has changed, an interrupt waits for the end of the step.
            writing = writing or changes_state(instruction)
            polls = not writing and self.cycles - polled > blocks.POLL_CYCLES
            polled = self.cycles if polls else polled
            boxes = kept.block(split.boxes), blocks.WORD * len(split.boxes[0]), len(split.boxes)
            rows.append(blocks.Row(code, kept.block(words), *boxes, split.threads, polls, polls and _wave(split)))
        self.rows = kept.block(rows)
        self.threads = max((row.threads for row in rows), default=1)

    def _test(self, instruction: Check | Jump, reached: list[float]) -> blocks.Test:
        flag = instruction.accesses[:1]
        where = (_slot(flag[0]), flag[0].offset) if flag else (0, 0)
        if isinstance(instruction, Check):
            return blocks.Test(*where, False, 0, 0, _slot(instruction.value))
        repeated = 0.0
        if instruction.distance < 0:
            repeated = self.cycles - reached[instruction.distance - 1]
            self.longest += repeated * (instruction.trips or math.inf)
        return blocks.Test(
            *where, not instruction.when if flag else blocks.NEVER, instruction.distance, int(repeated), 0
        )

    def _readable(self, array: np.ndarray, dtype: np.dtype) -> int:
        if array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype:
            return self._lent.data(array)
        self.staged.append((np.empty(array.shape, dtype), array))
        return self.kept.data(self.staged[-1][0])

    def _code(self, *recipe: str) -> int:
        code = loader.load(*recipe)
        self.kept.object(code)
        return code.address

    def _kernel(self, instruction: Fused | Matmul | Routine) -> tuple[int, Sequence[int], tasks.Split]:
        if isinstance(instruction, Routine) and instruction.name in ATTENTION:
            return attention.plan(instruction, self.kept)
        if isinstance(instruction, Routine):
            from jitgrad.backends.cpu import routines  # it loads LAPACK

            return routines.plan(instruction, self.kept)
        return self._matmul(instruction) if isinstance(instruction, Matmul) else self._fused(instruction)

    def _fused(self, fused: Fused) -> tuple[int, Sequence[int], tasks.Split]:
        form = form_of(fused, target.current())
        split = self._splitter.split(fused, form)
        return self._code("fused", source.source_of(form)), source.words_of(fused), split

    def _matmul(self, matmul: Matmul) -> tuple[int, Sequence[int], tasks.Split]:
        a, b, blocking = matmul.a, matmul.b, tuning.blocking(matmul, target.current())
        size, batch_rank = matmul.dtype.itemsize, len(a.strides) - 2
        tile, form = epilogue_of(matmul, blocking.column_block)
        sides = [word for x in (a, b) for word in (_slot(x), *(size * n for n in (x.offset, *x.strides[-2:])))]
        if matmul.gathered:
            sides[2:4] = (self.kept.data(size * fold.positions()) for fold in matmul.gathered)
        epilogue = self._code("fused", source.source_of(form)), self.kept.block(source.words_of(matmul.epilogue, tile))
        spanning = (x for x in dict.fromkeys(matmul.epilogue.operands) if all(x.strides) and not batch_rank)
        streams = [
            blocks.Stream(_slot(x), *(x.buffer.dtype.itemsize * n for n in (x.offset, *x.strides)))
            for x in spanning
            if x.buffer
        ]
        product = blocks.Product._make(
            [*sides, batch_rank, matmul.depth, *blocking, self.kept.block(streams), len(streams), *epilogue]
        )
        batch = [size * x.strides[axis] for axis in range(batch_rank) for x in (a, b)]
        split = self._splitter.split(matmul, form)
        variant = f"{matmul.dtype} {tuning.variant(matmul, target.current())}"
        return self._code("matmul", variant), [*product, *batch], split


def _on_stop(program: Program, slots: int, host_calls: dict[int, host.HostCall], row: int) -> None:
    """If this returns, the program goes on from the next row."""
    if row in host_calls:
        return host_calls[row]()
    if row == blocks.REENTERED:
        advice = "have the handler set a flag, and make the call between steps"
        raise error(RuntimeError, f"a signal handler called the compiled function that it interrupted: {advice}")
    check = program.instructions[row]
    assert isinstance(check, Check)
    address = ctypes.c_int64.from_address(slots + blocks.WORD * _slot(check.value)).value
    raise check.failure.exception(ctypes.c_int64.from_address(address).value)


class Executable(interface.Executable):
    def __init__(self, program: Program, workspace: Workspace | None = None) -> None:
        super().__init__(program)
        workspace = workspace or Workspace()
        reused = workspace.filled
        with interface.memory_for(program, 0, reused), preparing:
            self._table = _Table(program, workspace)
        self.nbytes = self._table.kept.nbytes
        with interface.memory_for(program, self.nbytes, reused):  # only now is the kernels' own memory known
            workspace.reserve(program.arena_bytes)
        self._storages = [buffer.origin._storage for buffer in program.of_kind("variable")]
        self._parameters = [Dynamic(np.ndarray, buffer.shape, buffer.dtype) for buffer in program.of_kind("argument")]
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
        return self._builtin(parameters, [*guards, *self._at_home()], single)

    def _at_home(self) -> list[Guard]:
        flags = [storage.on_device.view(np.uint8)[None] for storage in self._storages]
        return [Guard("bytes", flag, None, np.zeros_like(flag)) for flag in flags]

    def direct_call(self) -> np.ndarray:
        """The block that `native.entry.direct` takes. It is valid as long as this object."""
        self._prepare()
        return self._call(self._table.kept, self._parameters, self._at_home(), single=False)

    def _builtin(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        kept, (method, definition) = blocks.Words(), _method()
        return _new_builtin(method, (self._call(kept, parameters, guards, single), kept, self._table, definition), None)

    def _call(
        self, kept: blocks.Words, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> np.ndarray:
        table, slot = self._table, 0

        def array(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, int, int]:
            return kept.object(dtype), len(shape), kept.block(shape)

        expected = []
        for parameter in parameters:
            if isinstance(parameter, Static):
                expected.append(blocks.Parameter(blocks.STATIC, kept.object(parameter.value), 0, 0, 0, 0))
            else:
                form = blocks.SCALAR if issubclass(parameter.kind, float | np.generic) else blocks.ARRAY
                kind = kept.object(parameter.kind if form == blocks.SCALAR else np.ndarray)
                expected.append(blocks.Parameter(form, kind, slot, *array(parameter.shape, parameter.dtype)))
                slot += 1
        watches = watches_of(kept, guards)
        results = [blocks.Result(x.number, *array(x.shape, x.dtype)) for x in self.program.of_kind("result")]
        call = blocks.Call(
            parameters=kept.block(expected),
            parameter_count=len(expected),
            watches=kept.block(watches),
            watch_count=len(watches),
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
            releases_gil=table.cycles + table.longest > _GIL_CYCLES,
            clock=table.clock.address,
            on_failure=kept.object(functools.partial(_on_stop, self.program, table.slots, table.host_calls)),
            declined=id(NotImplemented),
            array_type=id(np.ndarray),
            new_array=_numpy_api[_NEW_FROM_DESCR],
            as_scalar=_numpy_api[_ARRAY_RETURN],
        )
        return np.array(call, np.int64)
