"""Turns a Program into the table that the native runner walks: a row for each instruction, a slot for each buffer."""

import contextlib
import ctypes
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import cast

import numpy as np

from jitgrad.backends import progress
from jitgrad.backends.cpu import blocks, host, kernels, loops, pool, tasks
from jitgrad.backends.cpu.clock import Clock
from jitgrad.backends.cpu.heap import Heap
from jitgrad.backends.cpu.region_rows import Region
from jitgrad.backends.cpu.region_source import RegionSource
from jitgrad.backends.cpu.resizer import Resizer
from jitgrad.backends.cpu.unrolled.costs import cycles_in_region
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.errors import error
from jitgrad.graph.symbolic import derived, hint, minimum
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import (
    Check,
    Fused,
    Instruction,
    Jump,
    Matmul,
    Program,
    Routine,
    is_host_call,
)

_ROW_CYCLES = 50
_PLANNED_WORDS = blocks.Row._fields.index("polls")
AUTOTUNED_CYCLES = 5_000_000  # a longer program is surely quicker on threads


def _wave(split: tasks.Split) -> int:
    """The tasks to run between two chances for signals to be handled, or zero for all."""
    waves = int(split.cycles / split.threads / (2 * tasks.LONGEST_TASK_CYCLES))
    return ceiling(len(split.boxes), waves * split.threads) * split.threads if waves > 1 else 0


def _row(kernel: tasks.Kernel, kept: blocks.Words) -> blocks.Row:
    code, words, (boxes, threads, _) = kernel
    return blocks.Row(code, kept.block(words), kept.block(boxes), blocks.WORD * len(boxes[0]), len(boxes), threads)


def _routine_row(routine: Routine) -> tuple[blocks.Row, tasks.Kernel, blocks.Words]:
    """The row, the kernel, and what keeps their blocks alive."""
    kernel = kernels.plan_routine(routine, kept := blocks.Words())
    return _row(kernel, kept), kernel, kept


def _word(planned: tuple[blocks.Row, ...], position: int) -> int:
    return int(planned[0][position])


class _Rows:
    """Writes the rows in order, and estimates how long they take."""

    def __init__(self, program: Program, regions: list[RegionSource], kept: blocks.Words, clock: Clock) -> None:
        self._kept, self._planner = kept, kernels.Planner(program, kept)
        self.loops = loops.Loops(program, kept, pool.shared.limit, self._planner.plan, clock.address)
        self.all: list[blocks.Row] = []
        self._kernels: dict[int, tasks.Kernel] = {}  # by row
        self._reached: list[float] = []  # the cycles before each row
        self.cycles = 0.0  # of one walk down the rows
        self.looped = 0.0  # that loops may add
        self._polled, self._commit = 0.0, program.commit
        self._program, self._sources = program, {i: source for source in regions for i in source.span}
        self.regions: list[Region] = []
        self.heaps: dict[Hashable, Heap] = defaultdict(lambda: Heap(kept))

    def add(self, instruction: Instruction) -> None:
        self._reached.append(self.cycles)
        source = self._sources.get(len(self.all))
        self.cycles += cycles_in_region(self._kept.at_hand(instruction)) if source else _ROW_CYCLES
        if isinstance(instruction, Check):
            failed, value = instruction.failed, instruction.value
            row = self._test(blocks.Test(failed.memory.number, failed.offset, value_slot=value.memory.number))
        elif isinstance(instruction, Jump):
            row = self._jump(instruction, counts=not source)
        elif source and source.unrolls(len(self.all)):
            row = self._test(blocks.Test(0, 0))
        elif is_host_call(instruction):
            row = self._test(host.stop_for(instruction))
        else:
            row = self._compute(instruction)
        self.all.append(row._replace(threads=minimum(row.threads, 1)) if source else row)
        if source and len(self.all) == source.span.stop:
            self.regions.append(Region(self._program, source, self.all, self.heaps, self._kept))
            for i, entry in self.regions[-1].entries.items():
                self.all[i] = entry

    def _test(self, test: blocks.Test) -> blocks.Row:
        return blocks.Row(0, self._kept.block(test))

    def _jump(self, jump: Jump, counts: bool) -> blocks.Row:
        """The row of a jump that opens a counted loop is replaced when the loop closes."""
        repeated = 0.0
        if jump.distance < 0:
            repeated = self.cycles - self._reached[jump.distance - 1]
            self.looped += repeated * (hint(jump.trips) or math.inf)
        if jump.closes_counted and counts:
            return self.loops.close(self.all, self._kernels, int(repeated))
        flag = jump.condition
        when = (flag.memory.number, flag.offset, not jump.when) if flag else (0, 0, blocks.NEVER)
        return self._test(blocks.Test(*when, jump.distance, int(repeated)))

    def _compute(self, instruction: Fused | Matmul | Routine) -> blocks.Row:
        if isinstance(instruction, Routine) and not kernels.takes_symbols(instruction):
            planned = self._kept.later(_routine_row, instruction)
            kernel = hint(planned)[1]
            self._kept.object(planned)
            self._kept.nbytes += hint(planned)[2].nbytes
            row = blocks.Row(*(derived(_word, planned, i) for i in range(_PLANNED_WORDS)))
        else:
            row = _row(kernel := self._planner.plan(instruction), self._kept)
        self._kernels[len(self.all)], split = kernel, kernel.split
        self.cycles += split.cycles
        if len(self.all) >= self._commit or self.cycles - self._polled <= blocks.POLL_CYCLES:
            return row
        self._polled = self.cycles
        return row._replace(polls=True, wave=_wave(split) if type(row.tasks) is int else 0)


class Table:
    """The rows of a program, and the memory that they work in."""

    def __init__(self, program: Program, regions: list[RegionSource], workspace: Workspace, kept: blocks.Words) -> None:
        self._program, self.workspace, self.kept = program, workspace, kept
        self._borrowed = blocks.Words()  # memory that belongs to others
        self.staged: list[tuple[np.ndarray, np.ndarray]] = []  # clean copies of awkward captured arrays
        self.clock = Clock(program, self.kept)
        needs_scratch = any(isinstance(x, Matmul | Routine) or getattr(x, "reduced", ()) for x in program.instructions)

        rows = _Rows(program, regions, self.kept, self.clock)
        for instruction in progress.compiling(program.instructions):
            rows.add(instruction)
        self.threads = max((x.threads if type(x.threads) is int else pool.shared.limit for x in rows.all), default=1)
        self.most_cycles = rows.cycles + rows.looped
        self._rows, self._regions, self._heaps = kept.array(rows.all), rows.regions, rows.heaps
        arena_slot = rows.loops.slot_count  # the last
        self.slots = self.kept.block(self._addresses(arena_slot + 1))
        placings = [blocks.Move(x.number, arena_slot, x.offset) for x in program.of_kind("temporary")]
        placed = kept.block(placings)
        self.result_shapes = [kept.block(x.outer[0]) for x in program.of_kind("result")]
        self._host_calls = {
            row: host.HostCall(instruction, self.slots, functools.partial(self.clock.charge, row), kept)
            for row, instruction in enumerate(program.instructions)
            if is_host_call(instruction)
        }
        run = blocks.Run(
            rows=self.kept.data(self._rows),
            row_count=len(rows.all),
            threads=self.threads,
            slots=self.slots,
            scratch=workspace.scratch if needs_scratch else 0,
            pool=pool.shared.address,
            workspace=workspace.address,
            autotuner=self.kept.block(blocks.NEW_AUTOTUNER) if self.most_cycles < AUTOTUNED_CYCLES else 0,
            clock=self.clock.address,
            arena_slot=arena_slot,
            placings=placed,
            placing_count=len(placings),
            sizes=kept.finish() if isinstance(kept, Resizer) else 0,
        )
        self.address = self.kept.block(run)

    def _addresses(self, count: int) -> list[int]:
        """The slots of what never moves. The native entry fills in the rest."""
        addresses = [0] * count
        for buffer in self._program.of_kind("variable"):
            addresses[buffer.number] = self._borrowed.data(buffer.origin._storage.host)
        for buffer in self._program.of_kind("captured"):
            addresses[buffer.number] = self._readable(buffer.origin, buffer.outer[1])
        return addresses

    def _readable(self, array: np.ndarray, dtype: np.dtype) -> int:
        if array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype:
            return self._borrowed.data(array)
        self.staged.append((np.empty(array.shape, dtype), array))
        return self.kept.data(self.staged[-1][0])

    def timed(self, run: Callable[[], object]) -> np.ndarray:
        """The seconds and the runs of each instruction, in one call of `run`."""
        with contextlib.ExitStack() as stack:
            for region in self._regions:
                stack.enter_context(region.counting(self._rows))
            stack.enter_context(self.clock.running())
            run()
        timings = self.clock.timings()
        for region in self._regions:
            region.share(timings)
        return timings

    def stage(self) -> None:
        for copy, array in self.staged:
            copy[...] = array

    def on_stop(self, row: int) -> None:
        """Handles a row at which the runner stopped. If this returns, the program goes on from the next."""
        if row in self._host_calls:
            return self._host_calls[row]()
        if row == blocks.RESIZING:
            return cast(Resizer, self.kept).resize()
        if row == blocks.STAGING:
            return self.stage()
        if row == blocks.BUSY:  # another thread is in a call. Python has the shortest sleep that each system offers
            return time.sleep(20e-6)
        if row == blocks.REENTERED:
            advice = "have the handler set a flag, and make the call between steps"
            raise error(RuntimeError, f"a signal handler called the compiled function that it interrupted: {advice}")
        check = self._program.instructions[row]
        if isinstance(check, Routine):
            raise self._heaps[check.options["heap"]].failure()
        assert isinstance(check, Check)
        address = ctypes.c_int64.from_address(self.slots + blocks.WORD * check.value.memory.number).value
        raise self.kept.now(check.failure).exception(ctypes.c_int64.from_address(address).value)
