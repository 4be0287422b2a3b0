"""Cuts a Program into CUDA graphs, at its jumps and its calls to the host. With none, a call is one launch."""

import collections
import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cuda import device
from jitgrad.backends.cuda.launch import Launch
from jitgrad.backends.cuda.source import Locate, address_of, fixed_launch
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.lower.program import Check, Jump, Program, Routine, copy_of, is_host_call, whole

_OPENING = -1  # the segment that begins a call, which stands alone since a loop may start at the first instruction


class _Segment(NamedTuple):
    launch: Callable[[], object] | None  # None if it has no work
    stop: int
    jump: Jump | None  # its last instruction
    call: Callable[[], None] | None = None  # or else this


class _HostCall:
    """Takes a routine's inputs to the host, and its outputs back."""

    def __init__(self, routine: Routine, planner: Planner) -> None:
        self._run = routine.options["function"].run
        self._inputs: list[tuple[np.ndarray, int]] = []  # each array, and its address on the GPU
        self._outputs: list[tuple[np.ndarray, int]] = []
        for access, shape in zip(routine.inputs, routine.shapes):
            assert access.buffer
            dtype = access.buffer.dtype
            if planner.locate(access.buffer).base:  # only a kernel can find memory that moves between calls
                fixed = planner.spare((routine, len(self._inputs)), shape, dtype)
                planner.compute(copy_of(access._replace(strides=(1,)), fixed, (math.prod(shape),)))
                access = whole(fixed)
            self._inputs.append((np.empty(shape, dtype), address_of(access, planner.locate)))
        for buffer in routine.written:
            self._outputs.append((np.empty(buffer.shape, buffer.dtype), planner.locate(buffer).address))

    def __call__(self) -> None:
        gpu, (due, *inputs) = device.shared(), self._inputs
        gpu.download(*due)
        if due[0]:
            for array, address in inputs:
                gpu.download(array, address)
            self._run(*(array for array, _ in (*inputs, *self._outputs)))
            for array, address in self._outputs:
                gpu.upload(address, array)


def _walk(segments: dict[int, _Segment], locate: Locate) -> None:
    """The host takes the jumps. It counts a scan's steps, and waits only for a condition that depends on data."""
    start, flag = _OPENING, np.empty((), bool)
    trips: collections.Counter[Jump] = collections.Counter()
    while start in segments:
        launch, start, jump, call = segments[start]
        if launch:
            launch()
        if call:
            call()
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
    cuts = [*jumps, *(i for i, x in enumerate(instructions) if is_host_call(x))]
    starts = sorted({0, *(i + 1 for i in cuts), *(i + x.distance for i, x in jumps.items())})
    starts = starts if record is None else list(range(len(instructions) + 1))
    single = not cuts and record is None
    # Nodes start in about the order that they are added, so the answer comes as early as it can.
    scalars = {buffer for buffer in program.of_kind("result") if not buffer.shape}
    awaited = (i + 1 for i, x in enumerate(instructions) if isinstance(x, Check) or scalars.intersection(x.written))
    early = max([starts[-1], *awaited])
    segments = {} if single else {_OPENING: _Segment(gpu.driver.graph(planner.take()), 0, None)}
    for start, stop in itertools.pairwise([*starts, len(instructions) + 1]):
        call = None
        for i in range(start, stop):
            if i == early:
                planner.answer(answer, scalars)
            for instruction in instructions[i : i + 1]:
                if isinstance(instruction, Check):
                    planner.check(_check(instruction, table, locate), instruction)
                elif is_host_call(instruction):
                    call = _HostCall(instruction, planner)
                elif not isinstance(instruction, Jump):
                    planner.compute(instruction)
        tasks = planner.take()
        if single:
            return gpu.driver.graph(tasks)
        launch = gpu.driver.graph(tasks) if tasks else None
        if record is not None and start < len(record):
            launch = _timed(launch, record[start])
        segments[start] = _Segment(launch, stop, jumps.get(stop - 1), call)
    return lambda: _walk(segments, locate)
