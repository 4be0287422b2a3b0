"""Cuts a Program at its jumps into CUDA graphs. With no jumps there is one graph, and a call is one launch."""

import collections
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cuda import device
from jitgrad.backends.cuda.launch import Launch
from jitgrad.backends.cuda.source import Locate, address_of, fixed_launch
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.lower.program import Check, Jump, Program

_OPENING = -1  # the segment that begins a call, which stands alone since a loop may start at the first instruction


class _Segment(NamedTuple):
    launch: Callable[[], object] | None  # None if it has no work
    stop: int
    jump: Jump | None  # its last instruction


def _walk(segments: dict[int, _Segment], locate: Locate) -> None:
    """The host takes the jumps. It counts a scan's steps, and waits only for a condition that depends on data."""
    start, flag = _OPENING, np.empty((), bool)
    trips: collections.Counter[Jump] = collections.Counter()
    while start in segments:
        launch, start, jump = segments[start]
        if launch:
            launch()
        if jump is None:
            continue
        if jump.trips:
            trips[jump] += 1
            flag[...] = trips[jump] % jump.trips
        elif jump.condition:
            device.shared().download(flag, address_of(jump.condition, locate))
        if not jump.condition or flag == jump.when:
            start += jump.distance - 1


def _check(check: Check, table: int, locate: Locate) -> Launch:
    gpu, operands = device.shared(), (address_of(x, locate) for x in check.accesses)
    return fixed_launch("check", table, gpu.halt.address, gpu.record.address, gpu.number_of(check.failure), *operands)


def _timed(launch: Callable[[], object] | None, record: np.ndarray) -> Callable[[], None]:
    synchronize = device.shared().driver.synchronize

    def run() -> None:
        synchronize()
        start = time.perf_counter()
        if launch:
            launch()
            synchronize()
        record[:] += time.perf_counter() - start, 1

    return run


def launcher(
    program: Program, locate: Locate, table: int, begin: Launch, answer: Launch, record: np.ndarray | None = None
) -> Callable[[], object]:
    """A function that starts one call. `begin` and `answer` are its mailbox's kernels, and `table` its address.

    With a `record`, each instruction is a graph of its own, and adds its seconds and one run to its row of that.
    """
    gpu, instructions = device.shared(), program.instructions
    planner = Planner(program, locate, gpu.halt.address, gpu.driver.largest_cluster, begin)
    jumps = {i: x for i, x in enumerate(instructions) if isinstance(x, Jump)}
    starts = sorted({0, *(i + 1 for i in jumps), *(i + x.distance for i, x in jumps.items())})
    starts = starts if record is None else list(range(len(instructions) + 1))
    single = not jumps and record is None
    # Nodes start in about the order that they are added, so the answer comes as early as it can.
    scalars = {buffer for buffer in program.of_kind("result") if not buffer.shape}
    awaited = (i + 1 for i, x in enumerate(instructions) if isinstance(x, Check) or scalars.intersection(x.written))
    early = max([starts[-1], *awaited])
    segments = {} if single else {_OPENING: _Segment(gpu.driver.graph(planner.take()), 0, None)}
    for start, stop in itertools.pairwise([*starts, len(instructions) + 1]):
        for i in range(start, stop):
            if i == early:
                planner.answer(answer, scalars)
            for instruction in instructions[i : i + 1]:
                if isinstance(instruction, Check):
                    planner.check(_check(instruction, table, locate), instruction)
                elif not isinstance(instruction, Jump):
                    planner.compute(instruction)
        tasks = planner.take()
        if single:
            return gpu.driver.graph(tasks)
        launch = gpu.driver.graph(tasks) if tasks else None
        if record is not None and start < len(record):
            launch = _timed(launch, record[start])
        segments[start] = _Segment(launch, stop, jumps.get(stop - 1))
    return lambda: _walk(segments, locate)
