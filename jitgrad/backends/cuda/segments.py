"""Cuts a Program into CUDA graphs, at its jumps and its calls to the host. With none, a call is one launch."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cuda import device
from jitgrad.backends.cuda.dispatch import plan
from jitgrad.backends.cuda.launch import Launch
from jitgrad.backends.cuda.source import Locate, address_of, fixed_launch
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.lower.program import Check, Instruction, Jump, Program, Routine, is_host_call

Action = Callable[[], object]

_OPENING = -1  # the segment that begins a call, which stands alone since a loop may start at the first instruction


class _Segment(NamedTuple):
    actions: Sequence[Action]  # the launch of its graph, if it has work; then its call to the host, if it ends in one
    stop: int
    jump: Jump | None  # its last instruction


class _HostCall:
    """Takes a routine's inputs to the host, and its outputs back."""

    def __init__(self, routine: Routine, planner: Planner) -> None:
        self._run = routine.options["function"].run
        accesses, shapes = [*map(planner.fixed, routine.inputs), *routine.outputs], [*routine.shapes, *routine.made]
        arrays = (np.empty(shape, x.memory.dtype) for x, shape in zip(accesses, shapes))
        copies = [(array, address_of(x, planner.locate)) for array, x in zip(arrays, accesses)]
        self._due, *self._inputs = copies[: len(routine.inputs)]
        self._outputs = copies[len(routine.inputs) :]

    def __call__(self) -> None:
        gpu, (due, at) = device.shared(), self._due
        gpu.download(due, at)
        if due:
            for array, address in self._inputs:
                gpu.download(array, address)
            self._run(*(array for array, _ in (*self._inputs, *self._outputs)))
            for array, address in self._outputs:
                gpu.upload(address, array)


def _walk(segments: dict[int, _Segment], locate: Locate) -> None:
    """The host takes the jumps. It counts a scan's steps, and waits only for a condition that depends on data."""
    start, flag = _OPENING, np.empty((), bool)
    trips: collections.Counter[Jump] = collections.Counter()
    while start in segments:
        actions, start, jump = segments[start]
        for action in actions:
            action()
        if jump is None:
            continue
        if jump.trips:
            trips[jump] += 1
            flag[...] = trips[jump] % jump.trips
        elif jump.condition:
            device.shared().download(flag, address_of(jump.condition, locate))
        if not jump.condition or flag == jump.when:
            start += jump.distance - 1


def _timed(actions: Sequence[Action], record: np.ndarray) -> None:
    synchronize = device.shared().driver.synchronize
    synchronize()
    start = time.perf_counter()
    for action in actions:
        action()
        synchronize()
    record[:] += time.perf_counter() - start, 1


def _starts(instructions: Sequence[Instruction]) -> list[int]:
    """Where segments start: at the beginning, after each jump and each call to the host, and where a jump lands."""
    after = (i + 1 for i, x in enumerate(instructions) if isinstance(x, Jump) or is_host_call(x))
    return sorted({0, *after, *(i + x.distance for i, x in enumerate(instructions) if isinstance(x, Jump))})


def _check(check: Check, table: int, locate: Locate) -> Launch:
    gpu, operands = device.shared(), (address_of(x, locate) for x in check.accesses)
    return fixed_launch("check", table, gpu.halt.address, gpu.record.address, gpu.number_of(check.failure), *operands)


def launcher(
    program: Program, locate: Locate, table: int, begin: Launch, answer: Launch, record: np.ndarray | None = None
) -> Action:
    """A function that starts one call. `begin` and `answer` are its mailbox's kernels, and `table` its address.

    With a `record`, each instruction is a graph of its own, and adds its seconds and one run to its row of that.
    """
    gpu, instructions = device.shared(), program.instructions
    planner = Planner(program, locate, gpu.halt.address, gpu.driver.largest_cluster, begin)
    starts = _starts(instructions) if record is None else list(range(len(instructions) + 1))
    # Nodes start in about the order that they are added, so the answer comes as early as it can.
    scalars = {buffer for buffer in program.of_kind("result") if not buffer.shape}
    awaited = (i + 1 for i, x in enumerate(instructions) if isinstance(x, Check) or scalars.intersection(x.written))
    early, end = max([starts[-1], *awaited]), len(instructions) + 1  # a last segment may hold only the answer

    def actions_of(start: int, stop: int) -> list[Action]:
        calls = []
        for i, instruction in enumerate(instructions[start:stop], start):
            if i == early:
                planner.answer(answer, scalars)
            if isinstance(instruction, Check):
                planner.check(_check(instruction, table, locate), instruction)
            elif is_host_call(instruction):
                calls.append(_HostCall(instruction, planner))
            elif not isinstance(instruction, Jump):
                plan(instruction, planner)
        if stop == end and early == len(instructions):
            planner.answer(answer, scalars)
        tasks = planner.take()
        return [gpu.driver.graph(tasks), *calls] if tasks else [*calls]

    if len(starts) == 1:
        return actions_of(0, end)[0]
    segments = {_OPENING: _Segment([gpu.driver.graph(planner.take())], 0, None)}
    jumps = {i + 1: x for i, x in enumerate(instructions) if isinstance(x, Jump)}
    for start, stop in itertools.pairwise([*starts, end]):
        actions = actions_of(start, stop)
        if record is not None and start < len(record):
            actions = [functools.partial(_timed, actions, record[start])]
        segments[start] = _Segment(actions, stop, jumps.get(stop))
    return functools.partial(_walk, segments, locate)
